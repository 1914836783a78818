// A PJRT plugin with two devices. Whatever it is asked to compile, it negates each f32 argument.
// The client option `fault` makes it refuse (1), crash (2), or get the last element wrong (3).
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uintptr_t word;
typedef struct { word code; const char* text; } Error;
typedef struct { word rank, dims[8], bytes; float* data; } Buffer;
static word fault, outputs = 1, devices[2] = {1, 2}, used, live_buffers;

#define FUNCTION(name) static Error* name(word* header)
#define ARG(n) header[2 + (n)]
static Error* fail(word code, const char* text) {
  Error* error = malloc(sizeof(Error));
  *error = (Error){code, text};
  return error;
}
static Error* give(word* into, const char* text) { into[0] = (word)text, into[1] = strlen(text); return 0; }
static Buffer* copy_of(Buffer model, const void* data) {
  Buffer* buffer = memcpy(malloc(sizeof model), &model, sizeof model);
  buffer->data = memcpy(malloc(model.bytes + 1), data, model.bytes);
  ++live_buffers;
  return buffer;
}

FUNCTION(nothing) { return 0; }
FUNCTION(error_message) { return give(&ARG(1), ((Error*)ARG(0))->text); }
FUNCTION(error_code) { ARG(1) = ((Error*)ARG(0))->code; return 0; }
FUNCTION(create) { fault = ARG(1) ? ((word*)ARG(0))[5] : 0; ARG(6) = fault + 1; return 0; }
FUNCTION(name) { return give(&ARG(1), "mock"); }
FUNCTION(version) { return give(&ARG(1), "1.0"); }
FUNCTION(all_devices) { ARG(1) = (word)devices, ARG(2) = 2; return 0; }
FUNCTION(used_devices) { ARG(1) = (word)devices, ARG(2) = used; return 0; }
FUNCTION(compile) {
  word* program = (word*)ARG(1);
  fault = ARG(0) - 1;
  if (fault == 1) return fail(12, "no such op here");
  if (fault == 2) abort();
  if (live_buffers) return fail(13, "the last run leaked its buffers");
  if (!memcmp((char*)program[4], "mlir", 4) && memcmp((char*)program[2], "ML\xefR", 4)) return fail(13, "not bytecode");
  // The bytes of the options hold num_replicas as field 4.
  used = memmem((void*)ARG(2), ARG(3), "\x20\x02\x28\x01", 4) ? 2 : 1;
  ARG(4) = 1;
  return 0;
}
FUNCTION(count_outputs) { ARG(1) = outputs; return 0; }
FUNCTION(upload) {
  if ((int)ARG(2) != 11) return fail(12, "only f32");
  Buffer model = {ARG(4), {0}, 4};
  for (word n = 0; n < model.rank; ++n) model.bytes *= model.dims[n] = ((word*)ARG(3))[n];
  ARG(11) = 1, ARG(12) = (word)copy_of(model, (void*)ARG(1));
  return 0;
}
FUNCTION(execute) {
  for (word device = 0; device < ARG(3); ++device) {
    Buffer* given = ((Buffer***)ARG(2))[device][0];
    Buffer* result = ((Buffer***)ARG(5))[device][0] = copy_of(*given, given->data);
    for (word n = 0; n + (fault == 3) < result->bytes / 4; ++n) result->data[n] = -result->data[n];
    ((word*)ARG(6))[device] = 1;
  }
  return 0;
}
FUNCTION(destroy_buffer) { --live_buffers; return 0; }
FUNCTION(element_type) { ARG(1) = 11; return 0; }
FUNCTION(dimensions) { ARG(1) = (word)((Buffer*)ARG(0))->dims, ARG(2) = ((Buffer*)ARG(0))->rank; return 0; }
FUNCTION(download) {
  Buffer* buffer = (Buffer*)ARG(0);
  word* layout = (word*)ARG(1);
  if (ARG(3) < buffer->bytes || layout[5] != buffer->rank) return fail(13, "the host's array does not fit");
  memcpy((void*)ARG(2), buffer->data, buffer->bytes);
  return 0;
}

#define AT(place) [5 + (place)] = (word)
word* GetPjrtApi(void) {
  static word table[80] = {
      sizeof table, [4] = (word)40 << 32, AT(0) nothing, AT(1) error_message, AT(2) error_code,
      AT(3) nothing, AT(4) nothing, AT(5) nothing, AT(8) nothing, AT(10) create, AT(12) name,
      AT(14) version, AT(16) all_devices, AT(20) compile, AT(22) upload, AT(40) nothing,
      AT(44) count_outputs, AT(50) nothing, AT(51) nothing, AT(52) used_devices, AT(55) execute,
      AT(58) destroy_buffer, AT(59) element_type, AT(60) dimensions, AT(70) download};
  return table;
}
