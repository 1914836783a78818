template <int Bytes> struct AtomicWord { typedef u32 type; };
template <> struct AtomicWord<8> { typedef u64 type; };

// Replace *address by update(*address). An element narrower than a word swaps the whole word.
template <class T, class Update> inline void atomic_update(T* address, Update update) {
  typedef typename AtomicWord<sizeof(T)>::type Word;
  const u64 byte = reinterpret_cast<u64>(address) % sizeof(Word);
  Word* word = reinterpret_cast<Word*>(reinterpret_cast<char*>(address) - byte);
  const Word mask = ~Word(0) >> 8 * (sizeof(Word) - sizeof(T));
  Word seen = *reinterpret_cast<volatile Word*>(word), expected;
  do {
    expected = seen;
    Word old_bits = expected >> 8 * byte & mask, new_bits = 0;
    T value;
    memcpy(&value, &old_bits, sizeof(T));
    value = update(value);
    memcpy(&new_bits, &value, sizeof(T));
    seen = atomicCAS(word, expected, expected ^ (old_bits ^ new_bits) << 8 * byte);
  } while (seen != expected);
}
