/* The library with a few of its private functions exported, for tests that compare them with Python's. */
#include "../peerloom.c"

uint64_t test_xxh3(const uint8_t *data, size_t size, uint64_t seed) { return xxh3(data, size, seed); }
void test_sha256(const uint8_t *data, size_t size, uint8_t *digest) { sha256(data, size, digest); }
uint16_t test_to_half(double real) { return to_half(real); }
size_t test_characters(const char *text) { return characters(text); }
