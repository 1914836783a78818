// A PJRT plugin with two devices. Whatever it is asked to compile, it negates each f32 argument.
// The client option `fault` makes it refuse (1), crash (2), or get the last element wrong (3).
// Like XLA's plugins, it refuses a structure that is smaller than pjrt_c_api.h 0.114 requires.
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
#define REQUIRE(structure, bytes) \
  if (((word*)(structure))[0] < (bytes)) return fail(13, "Unexpected size of " #structure)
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
FUNCTION(create) { if (ARG(1)) REQUIRE(ARG(0), 56); fault = ARG(1) ? ((word*)ARG(0))[5] : 0; ARG(6) = fault + 1; return 0; }
FUNCTION(name) { return give(&ARG(1), "mock"); }
FUNCTION(version) { return give(&ARG(1), "1.0"); }
FUNCTION(all_devices) { ARG(1) = (word)devices, ARG(2) = 2; return 0; }
FUNCTION(used_devices) { ARG(1) = (word)devices, ARG(2) = used; return 0; }
FUNCTION(compile) {
  word* program = (word*)ARG(1);
  REQUIRE(program, 48);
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
  word* options = (word*)ARG(1);
  REQUIRE(options, 112);
  // XLA reads through each of these that is not zero.
  for (word n = 2; n < options[0] / sizeof(word); ++n) if (options[n]) return fail(13, "stray option");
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
  REQUIRE(layout, 76);
  REQUIRE(layout + 2, 56);
  if (ARG(3) < buffer->bytes || layout[5] != buffer->rank) return fail(13, "the host's array does not fit");
  memcpy((void*)ARG(2), buffer->data, buffer->bytes);
  return 0;
}

// The place of each function in the table, and the size of its argument.
#define FUNCTIONS(X) \
  X(0, nothing, 24) X(1, error_message, 40) X(2, error_code, 28) X(3, nothing, 16) \
  X(4, nothing, 32) X(5, nothing, 24) X(8, nothing, 24) X(10, create, 88) \
  X(12, name, 40) X(14, version, 40) X(16, all_devices, 40) X(20, compile, 56) \
  X(22, upload, 120) X(40, nothing, 24) X(44, count_outputs, 32) X(50, nothing, 24) \
  X(51, nothing, 32) X(52, used_devices, 40) X(55, execute, 80) X(58, destroy_buffer, 24) \
  X(59, element_type, 28) X(60, dimensions, 40) X(70, download, 56)
#define CHECKED(place, function, bytes) FUNCTION(at_##place) { REQUIRE(header, bytes); return function(header); }
#define ENTRY(place, function, bytes) [5 + (place)] = (word)at_##place,
FUNCTIONS(CHECKED)

word* GetPjrtApi(void) {
  static word table[80] = {sizeof table, [4] = (word)40 << 32, FUNCTIONS(ENTRY)};
  return table;
}
