/* The part of Peerloom that must run in a game's process: it checks samples, appends them to the spool, and keeps a
 * sidecar running. docs/formats.md has the formats of the spool and of the sidecar's pipe.
 *
 * One mutex guards a node. Two threads do all that is slow, and hold the mutex for none of it: the listener starts the
 * sidecar and reads its messages, and the speaker writes to it and prepares the next segment of the spool.
 *
 * The sections, each of which uses only those above it: errors and bytes, hashes, the operating system, values, the
 * node, the spool, episodes, the sidecar, and the public functions. Every supported processor is little-endian.
 */
#if defined(_WIN32)
#undef _WIN32_WINNT
#define _WIN32_WINNT 0x0601
#define __USE_MINGW_ANSI_STDIO 1
#define WIN32_LEAN_AND_MEAN
#elif !defined(_GNU_SOURCE)
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#endif

#include "peerloom.h"

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <process.h>
#include <windows.h>
#else
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#endif

#if defined(__SSE2__) || defined(_M_X64)
#include <emmintrin.h>
#elif defined(__ARM_NEON)
#include <arm_neon.h>
#endif

#ifdef __APPLE__
#include <crt_externs.h>
#define environ (*_NSGetEnviron())
#elif !defined(_WIN32) && !defined(__linux__)
extern char **environ;
#endif

#ifdef _MSC_VER
#define THREAD_LOCAL __declspec(thread)
#else
#define THREAD_LOCAL __thread
#endif

#define PATH_BYTES 4096
#define NAME_BYTES 40 /* Of a file in the spool's folder. */
#define MIB (UINT64_C(1) << 20)
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

/* ======== Errors and bytes ======== */

static THREAD_LOCAL char last_error[1024];

static peerloom_result fail(peerloom_result result, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    return result;
}

static peerloom_result out_of_memory(void) { return fail(PEERLOOM_SYSTEM_ERROR, "there is no memory left"); }

/* Bytes that grow. After an allocation fails, `failed` is set, and whatever is added is ignored. */
typedef struct {
    uint8_t *data;
    size_t size, room;
    bool failed;
} buffer;

static void clear(buffer *b) {
    b->size = 0;
    b->failed = false;
}

/* Adds `size` bytes and returns them, or NULL. */
static uint8_t *extend(buffer *b, size_t size) {
    b->failed |= size > SIZE_MAX / 4 - b->size;
    if (!b->failed && (!b->data || b->size + size > b->room)) {
        size_t room = GREATER(b->size + size + 64, b->size * 2);
        uint8_t *data = (uint8_t *)realloc(b->data, room);
        b->failed = !data;
        if (data) {
            b->data = data;
            b->room = room;
        }
    }
    if (b->failed) return NULL;
    b->size += size;
    return b->data + b->size - size;
}

static void put(buffer *b, const void *data, size_t size) {
    uint8_t *place = extend(b, size);
    if (place && size) memcpy(place, data, size);
}

/* MessagePack. Each kind is written in its widest form, which any reader takes. */
enum { MP_NIL = 0xc0, MP_FALSE = 0xc2, MP_BIN = 0xc6, MP_UINT = 0xcf, MP_STR = 0xdb, MP_ARRAY = 0xdd, MP_MAP = 0xdf };

static void put_head(buffer *b, int kind, uint64_t number) {
    int width = kind == MP_UINT ? 8 : kind >= MP_BIN ? 4 : 0;
    uint8_t head[9] = {(uint8_t)kind};
    for (int i = 0; i < width; i++) head[width - i] = (uint8_t)(number >> 8 * i);
    put(b, head, (size_t)width + 1);
}

static void put_sized(buffer *b, int kind, const void *data, size_t size) {
    put_head(b, data ? kind : MP_NIL, size);
    put(b, data, size);
}

static void put_text(buffer *b, const char *text) { put_sized(b, MP_STR, text, text ? strlen(text) : 0); }

/* The four below write a key of a map, and its value. */
static void put_key(buffer *b, const char *key, int kind, uint64_t number) {
    put_text(b, key);
    put_head(b, kind, number);
}

static void put_key_flag(buffer *b, const char *key, bool flag) { put_key(b, key, MP_FALSE + flag, 0); }

static void put_key_bytes(buffer *b, const char *key, const void *data, size_t size) {
    put_text(b, key);
    put_sized(b, MP_BIN, data, size);
}

static void put_key_text(buffer *b, const char *key, const char *text) {
    put_text(b, key);
    put_text(b, text);
}

static uint64_t load64(const uint8_t *p) {
    uint64_t value;
    memcpy(&value, p, 8);
    return value;
}

static uint32_t load32(const uint8_t *p) {
    uint32_t value;
    memcpy(&value, p, 4);
    return value;
}

/* Reads a message of the sidecar's. Past its end, `failed` is set, and all is zero or empty. */
typedef struct {
    const uint8_t *next, *end;
    bool failed;
} reader;

static uint64_t take_number(reader *r) {
    r->failed |= r->end - r->next < 8;
    if (r->failed) return 0;
    r->next += 8;
    return load64(r->next - 8);
}

/* A length, or the number of the items that follow. */
static size_t take_count(reader *r) {
    uint64_t count = take_number(r);
    r->failed |= count > (uint64_t)(r->end - r->next);
    return r->failed ? 0 : (size_t)count;
}

static const char *take_bytes(reader *r, size_t *size) {
    *size = take_count(r);
    const char *data = (const char *)r->next;
    r->failed = r->failed || r->next + *size == r->end || data[*size];
    if (r->failed) {
        *size = 0;
        return "";
    }
    r->next += *size + 1;
    return data;
}

static const char *take_text(reader *r) {
    size_t size;
    return take_bytes(r, &size);
}

/* Replaces `*place` by a copy of `text`, which may be NULL. */
static bool keep_text(char **place, const char *text) {
    char *copy = text ? (char *)malloc(strlen(text) + 1) : NULL;
    if (text && !copy) return false;
    if (copy) memcpy(copy, text, strlen(text) + 1);
    free(*place);
    *place = copy;
    return true;
}

static void write_hex(char *text, const uint8_t *data, size_t size) {
    for (size_t i = 0; i < 2 * size; i++) text[i] = "0123456789abcdef"[data[i / 2] >> (i % 2 ? 0 : 4) & 15];
}

/* How many characters the text has, or SIZE_MAX if it is not UTF-8. */
static size_t characters(const char *text) {
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    size_t count = 0;
    for (const uint8_t *p = (const uint8_t *)text; *p; count++) {
        uint32_t code = *p++;
        if (code < 0x80) continue;
        if (code < 0xc0 || code > 0xf4) return SIZE_MAX;
        int more = code >= 0xf0 ? 3 : code >= 0xe0 ? 2 : 1;
        code &= 0x3fu >> more;
        for (int i = 0; i < more; i++) {
            if ((*p & 0xc0) != 0x80) return SIZE_MAX;
            code = code << 6 | (*p++ & 0x3fu);
        }
        if (code < least[more] || code > 0x10ffff || (code >= 0xd800 && code < 0xe000)) return SIZE_MAX;
    }
    return count;
}

static peerloom_result check_text(const char *what, const char *text, size_t length_max) {
    if (!text || characters(text) <= length_max) return PEERLOOM_OK;
    return fail(PEERLOOM_BAD_USE, "%s must be UTF-8 text of at most %u characters", what, (unsigned)length_max);
}

/* ======== Hashes: SHA-256 (FIPS 180-4) for identifiers and ids, and 64-bit XXH3 for the spool's checksums ======== */

static uint32_t rotate32(uint32_t x, int bits) { return x >> bits | x << (32 - bits); }

static void sha256_block(uint32_t state[8], const uint8_t block[64]) {
    static const uint32_t k[64] = {
        0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
        0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
        0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
        0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
        0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
        0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
        0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
        0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};
    uint32_t w[64], v[8];
    memcpy(v, state, sizeof v);
    for (int i = 0; i < 64; i++) {
        if (i < 16) {
            const uint8_t *p = block + 4 * i;
            w[i] = (uint32_t)p[0] << 24 | (uint32_t)p[1] << 16 | (uint32_t)p[2] << 8 | p[3];
        } else {
            uint32_t a = w[i - 15], b = w[i - 2];
            w[i] = w[i - 16] + w[i - 7] + (rotate32(a, 7) ^ rotate32(a, 18) ^ a >> 3) +
                   (rotate32(b, 17) ^ rotate32(b, 19) ^ b >> 10);
        }
        uint32_t first = v[7] + (rotate32(v[4], 6) ^ rotate32(v[4], 11) ^ rotate32(v[4], 25)) +
                         ((v[4] & v[5]) ^ (~v[4] & v[6])) + k[i] + w[i];
        uint32_t second = (rotate32(v[0], 2) ^ rotate32(v[0], 13) ^ rotate32(v[0], 22)) +
                          ((v[0] & v[1]) ^ (v[0] & v[2]) ^ (v[1] & v[2]));
        memmove(v + 1, v, 7 * sizeof *v);
        v[4] += first;
        v[0] = first + second;
    }
    for (int i = 0; i < 8; i++) state[i] += v[i];
}

static void sha256(const void *data, size_t size, uint8_t digest[32]) {
    uint32_t state[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                         0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
    uint8_t tail[128] = {0};
    size_t whole = size - size % 64, tail_size = size % 64 < 56 ? 64 : 128;
    for (size_t at = 0; at < whole; at += 64) sha256_block(state, (const uint8_t *)data + at);
    memcpy(tail, (const uint8_t *)data + whole, size % 64);
    tail[size % 64] = 0x80;
    for (size_t i = 0; i < 8; i++) tail[tail_size - 1 - i] = (uint8_t)((uint64_t)size * 8 >> 8 * i);
    for (size_t at = 0; at < tail_size; at += 64) sha256_block(state, tail + at);
    for (int i = 0; i < 32; i++) digest[i] = (uint8_t)(state[i / 4] >> (24 - 8 * (i % 4)));
}

static const uint8_t xxh_secret[192] = {
    0xb8, 0xfe, 0x6c, 0x39, 0x23, 0xa4, 0x4b, 0xbe, 0x7c, 0x01, 0x81, 0x2c, 0xf7, 0x21, 0xad, 0x1c, 0xde, 0xd4,
    0x6d, 0xe9, 0x83, 0x90, 0x97, 0xdb, 0x72, 0x40, 0xa4, 0xa4, 0xb7, 0xb3, 0x67, 0x1f, 0xcb, 0x79, 0xe6, 0x4e,
    0xcc, 0xc0, 0xe5, 0x78, 0x82, 0x5a, 0xd0, 0x7d, 0xcc, 0xff, 0x72, 0x21, 0xb8, 0x08, 0x46, 0x74, 0xf7, 0x43,
    0x24, 0x8e, 0xe0, 0x35, 0x90, 0xe6, 0x81, 0x3a, 0x26, 0x4c, 0x3c, 0x28, 0x52, 0xbb, 0x91, 0xc3, 0x00, 0xcb,
    0x88, 0xd0, 0x65, 0x8b, 0x1b, 0x53, 0x2e, 0xa3, 0x71, 0x64, 0x48, 0x97, 0xa2, 0x0d, 0xf9, 0x4e, 0x38, 0x19,
    0xef, 0x46, 0xa9, 0xde, 0xac, 0xd8, 0xa8, 0xfa, 0x76, 0x3f, 0xe3, 0x9c, 0x34, 0x3f, 0xf9, 0xdc, 0xbb, 0xc7,
    0xc7, 0x0b, 0x4f, 0x1d, 0x8a, 0x51, 0xe0, 0x4b, 0xcd, 0xb4, 0x59, 0x31, 0xc8, 0x9f, 0x7e, 0xc9, 0xd9, 0x78,
    0x73, 0x64, 0xea, 0xc5, 0xac, 0x83, 0x34, 0xd3, 0xeb, 0xc3, 0xc5, 0x81, 0xa0, 0xff, 0xfa, 0x13, 0x63, 0xeb,
    0x17, 0x0d, 0xdd, 0x51, 0xb7, 0xf0, 0xda, 0x49, 0xd3, 0x16, 0x55, 0x26, 0x29, 0xd4, 0x68, 0x9e, 0x2b, 0x16,
    0xbe, 0x58, 0x7d, 0x47, 0xa1, 0xfc, 0x8f, 0xf8, 0xb8, 0xd1, 0x7a, 0xd0, 0x31, 0xce, 0x45, 0xcb, 0x3a, 0x8f,
    0x95, 0x16, 0x04, 0x28, 0xaf, 0xd7, 0xfb, 0xca, 0xbb, 0x4b, 0x40, 0x7e};
#define XXH_P1 UINT64_C(0x9E3779B185EBCA87)
#define XXH_P2 UINT64_C(0xC2B2AE3D27D4EB4F)
#define XXH_P3 UINT64_C(0x165667B19E3779F9)

static uint64_t reverse_bytes(uint64_t x) {
    uint64_t reversed = 0;
    for (int i = 0; i < 8; i++) reversed = reversed << 8 | (x >> 8 * i & 255);
    return reversed;
}

/* The two halves of a 128-bit product, XORed. */
static uint64_t xxh_fold(uint64_t a, uint64_t b) {
    uint64_t low = (a & 0xffffffff) * (b & 0xffffffff), upper = (a >> 32) * (b & 0xffffffff);
    uint64_t cross = (low >> 32) + (upper & 0xffffffff) + (a & 0xffffffff) * (b >> 32);
    return a * b ^ ((upper >> 32) + (cross >> 32) + (a >> 32) * (b >> 32));
}

static uint64_t xxh_mix(const uint8_t *data, const uint8_t *secret, uint64_t seed) {
    return xxh_fold(load64(data) ^ (load64(secret) + seed), load64(data + 8) ^ (load64(secret + 8) - seed));
}

static uint64_t xxh_avalanche(uint64_t h) {
    h = (h ^ h >> 37) * UINT64_C(0x165667919E3779F9);
    return h ^ h >> 32;
}

static uint64_t xxh_short(const uint8_t *p, size_t size, uint64_t seed) {
    const uint8_t *s = xxh_secret;
    uint64_t h;
    if (size > 8) {
        uint64_t low = load64(p) ^ ((load64(s + 24) ^ load64(s + 32)) + seed);
        uint64_t high = load64(p + size - 8) ^ ((load64(s + 40) ^ load64(s + 48)) - seed);
        return xxh_avalanche(size + reverse_bytes(low) + high + xxh_fold(low, high));
    }
    if (size >= 4) {
        seed ^= reverse_bytes(seed & 0xffffffff);
        h = (load32(p + size - 4) + ((uint64_t)load32(p) << 32)) ^ ((load64(s + 8) ^ load64(s + 16)) - seed);
        h = (h ^ (h << 49 | h >> 15) ^ (h << 24 | h >> 40)) * UINT64_C(0x9FB21C651E98DF25);
        h = (h ^ ((h >> 35) + size)) * UINT64_C(0x9FB21C651E98DF25);
        return h ^ h >> 28;
    }
    if (size) {
        h = (uint64_t)p[0] << 16 | (uint64_t)p[size / 2] << 24 | p[size - 1] | size << 8;
        h ^= (load32(s) ^ load32(s + 4)) + seed;
    } else {
        h = seed ^ load64(s + 56) ^ load64(s + 64);
    }
    h = (h ^ h >> 33) * XXH_P2;
    h = (h ^ h >> 29) * XXH_P3;
    return h ^ h >> 32;
}

/* Adds 16 bytes to two of the eight sums. Much of a large sample's time goes here. */
static inline void xxh_pair(uint64_t sums[2], const uint8_t *data, const uint8_t *secret) {
#if defined(__SSE2__) || defined(_M_X64)
    __m128i words = _mm_loadu_si128((const __m128i *)data);
    __m128i keyed = _mm_xor_si128(words, _mm_loadu_si128((const __m128i *)secret));
    __m128i term = _mm_add_epi64(_mm_shuffle_epi32(words, 0x4e), _mm_mul_epu32(keyed, _mm_srli_epi64(keyed, 32)));
    _mm_storeu_si128((__m128i *)sums, _mm_add_epi64(_mm_loadu_si128((const __m128i *)sums), term));
#elif defined(__ARM_NEON)
    uint64x2_t words = vreinterpretq_u64_u8(vld1q_u8(data));
    uint64x2_t keyed = veorq_u64(words, vreinterpretq_u64_u8(vld1q_u8(secret)));
    uint64x2_t term = vmlal_u32(vextq_u64(words, words, 1), vmovn_u64(keyed), vshrn_n_u64(keyed, 32));
    vst1q_u64(sums, vaddq_u64(vld1q_u64(sums), term));
#else
    uint64_t a = load64(data), b = load64(data + 8), keyed_a = a ^ load64(secret), keyed_b = b ^ load64(secret + 8);
    sums[0] += b + (keyed_a & 0xffffffff) * (keyed_a >> 32);
    sums[1] += a + (keyed_b & 0xffffffff) * (keyed_b >> 32);
#endif
}

/* Written out, so that the sums stay in registers. */
static inline void xxh_stripes(uint64_t sums[8], const uint8_t *data, const uint8_t *secret, size_t count) {
    uint64_t s[8];
    memcpy(s, sums, sizeof s);
    for (; count; count--, data += 64, secret += 8) {
        xxh_pair(s, data, secret);
        xxh_pair(s + 2, data + 16, secret + 16);
        xxh_pair(s + 4, data + 32, secret + 32);
        xxh_pair(s + 6, data + 48, secret + 48);
    }
    memcpy(sums, s, sizeof s);
}

static uint64_t xxh_long(const uint8_t *p, size_t size, uint64_t seed) {
    uint64_t sums[8] = {
        0xC2B2AE3D, XXH_P1, XXH_P2, XXH_P3, UINT64_C(0x85EBCA77C2B2AE63), 0x85EBCA77, UINT64_C(0x27D4EB2F165667C5),
        0x9E3779B1};
    uint8_t secret[192];
    for (int i = 0; i < 24; i++) {
        uint64_t word = load64(xxh_secret + 8 * i) + (i % 2 ? 0 - seed : seed);
        memcpy(secret + 8 * i, &word, 8);
    }
    size_t blocks = (size - 1) / 1024;
    for (size_t block = 0; block < blocks; block++) {
        xxh_stripes(sums, p + 1024 * block, secret, 16);
        for (int i = 0; i < 8; i++) sums[i] = (sums[i] ^ sums[i] >> 47 ^ load64(secret + 128 + 8 * i)) * 0x9E3779B1;
    }
    xxh_stripes(sums, p + 1024 * blocks, secret, (size - 1) % 1024 / 64);
    xxh_stripes(sums, p + size - 64, secret + 121, 1);
    uint64_t h = size * XXH_P1;
    for (int i = 0; i < 8; i += 2)
        h += xxh_fold(sums[i] ^ load64(secret + 11 + 8 * i), sums[i + 1] ^ load64(secret + 19 + 8 * i));
    return xxh_avalanche(h);
}

static uint64_t xxh3(const uint8_t *p, size_t size, uint64_t seed) {
    if (size <= 16) return xxh_short(p, size, seed);
    if (size > 240) return xxh_long(p, size, seed);
    uint64_t h = size * XXH_P1;
    if (size <= 128) {
        for (size_t i = 0; 32 * i < size; i++)
            h += xxh_mix(p + 16 * i, xxh_secret + 32 * i, seed) +
                 xxh_mix(p + size - 16 * (i + 1), xxh_secret + 32 * i + 16, seed);
        return xxh_avalanche(h);
    }
    for (size_t i = 0; i < 8; i++) h += xxh_mix(p + 16 * i, xxh_secret + 16 * i, seed);
    h = xxh_avalanche(h);
    for (size_t i = 8; i < size / 16; i++) h += xxh_mix(p + 16 * i, xxh_secret + 16 * (i - 8) + 3, seed);
    return xxh_avalanche(h + xxh_mix(p + size - 16, xxh_secret + 119, seed));
}

/* ======== The operating system. A file is named by its folder and its name, and no child process inherits it ========
 */

#define SIDECAR_ARGUMENT "native-sidecar"

typedef void (*file_visitor)(void *state, const char *name, uint64_t bytes);

static const char *join(char path[PATH_BYTES], const char *folder, const char *name) {
    return snprintf(path, PATH_BYTES, "%s/%s", folder, name) < PATH_BYTES ? path : "";
}

#ifdef _WIN32

typedef HANDLE os_file;
typedef SRWLOCK os_mutex;
typedef CONDITION_VARIABLE os_signal;
typedef HANDLE os_thread;
typedef struct {
    HANDLE handle, input, output;
    uint64_t pid; /* 0 once it has ended. */
} os_process;
#define NO_FILE INVALID_HANDLE_VALUE
#define THREAD_FUNCTION(name) unsigned __stdcall name(void *argument)

static const wchar_t *widen(wchar_t wide[PATH_BYTES], const char *text) {
    return MultiByteToWideChar(CP_UTF8, 0, text, -1, wide, PATH_BYTES) ? wide : L"";
}

static const wchar_t *wide_path(wchar_t wide[PATH_BYTES], const char *folder, const char *name) {
    char path[PATH_BYTES];
    return widen(wide, join(path, folder, name));
}

static void os_init(os_mutex *mutex, os_signal *signals, int count) {
    InitializeSRWLock(mutex);
    for (int i = 0; i < count; i++) InitializeConditionVariable(signals + i);
}

#define os_destroy(mutex, signals, count) ((void)0)
#define os_lock AcquireSRWLockExclusive
#define os_unlock ReleaseSRWLockExclusive
#define os_wake WakeAllConditionVariable
#define os_now_ms GetTickCount64
#define os_pid GetCurrentProcessId
#define os_close CloseHandle

static void os_wait(os_signal *signal, os_mutex *mutex, uint64_t ms) {
    SleepConditionVariableSRW(signal, mutex, (DWORD)ms, 0);
}

static bool os_start_thread(os_thread *thread, THREAD_FUNCTION((*function)), void *argument) {
    *thread = (HANDLE)_beginthreadex(NULL, 0, function, argument, 0, NULL);
    return *thread != NULL;
}

static void os_join(os_thread thread) {
    WaitForSingleObject(thread, INFINITE);
    CloseHandle(thread);
}

static const char *os_error(void) {
    static THREAD_LOCAL char text[32];
    snprintf(text, sizeof text, "Windows error %lu", GetLastError());
    return text;
}

static bool os_was_denied(void) {
    return GetLastError() == ERROR_ACCESS_DENIED || GetLastError() == ERROR_WRITE_PROTECT;
}

/* Makes the file if need be. */
static os_file os_open(const char *folder, const char *name) {
    wchar_t path[PATH_BYTES];
    return CreateFileW(wide_path(path, folder, name), GENERIC_READ | GENERIC_WRITE,
                       FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, NULL, OPEN_ALWAYS, 0, NULL);
}

static bool os_write(os_file file, const void *data, size_t size, uint64_t offset) {
    OVERLAPPED place = {0};
    DWORD written;
    place.Offset = (DWORD)offset;
    return WriteFile(file, data, (DWORD)size, &written, &place) && written == size;
}

static bool os_truncate(os_file file, uint64_t size) {
    LARGE_INTEGER end;
    end.QuadPart = (LONGLONG)size;
    return SetFilePointerEx(file, end, NULL, FILE_BEGIN) && SetEndOfFile(file);
}

static bool os_sync(os_file file) { return FlushFileBuffers(file); }
static void os_sync_folder(const char *folder) { (void)folder; } /* Windows has no such call. */

static bool os_try_lock(os_file file) {
    OVERLAPPED place = {0};
    return LockFileEx(file, LOCKFILE_EXCLUSIVE_LOCK | LOCKFILE_FAIL_IMMEDIATELY, 0, 1, 0, &place);
}

static void os_release_lock(os_file file) { UnlockFile(file, 0, 0, 1, 0); }

/* True if the file is gone. */
static bool os_delete(const char *folder, const char *name) {
    wchar_t path[PATH_BYTES];
    return DeleteFileW(wide_path(path, folder, name)) || GetLastError() == ERROR_FILE_NOT_FOUND ||
           GetLastError() == ERROR_PATH_NOT_FOUND;
}

static bool os_rename(const char *folder, const char *from, const char *to) {
    wchar_t old_path[PATH_BYTES], new_path[PATH_BYTES];
    return MoveFileExW(wide_path(old_path, folder, from), wide_path(new_path, folder, to), 0);
}

static void os_make_folder(const char *folder) {
    wchar_t path[PATH_BYTES];
    CreateDirectoryW(widen(path, folder), NULL);
}

static uint64_t os_free_bytes(const char *folder) {
    wchar_t path[PATH_BYTES];
    ULARGE_INTEGER bytes;
    return GetDiskFreeSpaceExW(wide_path(path, folder, ""), &bytes, NULL, NULL) ? bytes.QuadPart : 0;
}

static bool os_list(const char *folder, file_visitor visit, void *state) {
    wchar_t path[PATH_BYTES];
    WIN32_FIND_DATAW found;
    HANDLE search = FindFirstFileW(wide_path(path, folder, "*"), &found);
    if (search == INVALID_HANDLE_VALUE) return GetLastError() == ERROR_PATH_NOT_FOUND;
    do {
        char name[NAME_BYTES];
        WIN32_FILE_ATTRIBUTE_DATA now; /* A listing does not keep up with the size of an open file. */
        if (WideCharToMultiByte(CP_UTF8, 0, found.cFileName, -1, name, sizeof name, NULL, NULL) &&
            GetFileAttributesExW(wide_path(path, folder, name), GetFileExInfoStandard, &now))
            visit(state, name, (uint64_t)now.nFileSizeHigh << 32 | now.nFileSizeLow);
    } while (FindNextFileW(search, &found));
    FindClose(search);
    return true;
}

/* A program's path that outlasts a change of the working folder. A bare name is left for the system to look up. */
static const char *os_program(char path[PATH_BYTES], const char *program) {
    wchar_t given[PATH_BYTES], full[PATH_BYTES];
    DWORD length = strpbrk(program, "/\\") ? GetFullPathNameW(widen(given, program), PATH_BYTES, full, NULL) : 0;
    bool known =
        length && length < PATH_BYTES && WideCharToMultiByte(CP_UTF8, 0, full, -1, path, PATH_BYTES, NULL, NULL);
    return known ? path : program;
}

static bool os_spawn(os_process *process, const char *program) {
    char line[PATH_BYTES + 32];
    wchar_t command[PATH_BYTES] = {0};
    uint64_t attributes[32];
    SIZE_T size = sizeof attributes;
    STARTUPINFOEXW start = {0};
    PROCESS_INFORMATION started;
    HANDLE theirs[2];
    snprintf(line, sizeof line, "\"%s\" " SIDECAR_ARGUMENT, program);
    widen(command, line);
    if (!CreatePipe(&theirs[0], &process->input, NULL, 65536)) return false;
    bool piped = CreatePipe(&process->output, &theirs[1], NULL, 65536);
    start.StartupInfo.cb = sizeof start;
    start.lpAttributeList = (LPPROC_THREAD_ATTRIBUTE_LIST)attributes;
    bool listed = piped && InitializeProcThreadAttributeList(start.lpAttributeList, 1, 0, &size), running = listed;
    if (listed) {
        start.StartupInfo.dwFlags = STARTF_USESTDHANDLES | STARTF_FORCEOFFFEEDBACK;
        start.StartupInfo.hStdInput = theirs[0];
        start.StartupInfo.hStdOutput = start.StartupInfo.hStdError = theirs[1];
        for (int i = 0; i < 2; i++) SetHandleInformation(theirs[i], HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT);
        running = UpdateProcThreadAttribute(start.lpAttributeList, 0, PROC_THREAD_ATTRIBUTE_HANDLE_LIST, theirs,
                                            sizeof theirs, NULL, NULL) &&
                  CreateProcessW(NULL, command, NULL, NULL, TRUE,
                                 EXTENDED_STARTUPINFO_PRESENT | CREATE_NEW_PROCESS_GROUP | CREATE_NO_WINDOW, NULL, NULL,
                                 &start.StartupInfo, &started);
    }
    DWORD error = GetLastError();
    if (listed) DeleteProcThreadAttributeList(start.lpAttributeList);
    CloseHandle(theirs[0]);
    if (piped) CloseHandle(theirs[1]);
    if (running) {
        CloseHandle(started.hThread);
        process->handle = started.hProcess;
        process->pid = started.dwProcessId;
    } else {
        CloseHandle(process->input);
        if (piped) CloseHandle(process->output);
    }
    SetLastError(error);
    return running;
}

/* The two below return how many bytes have moved, and 0 at the end. */
static size_t os_receive(const os_process *process, void *data, size_t size) {
    DWORD moved;
    return ReadFile(process->output, data, (DWORD)size, &moved, NULL) ? moved : 0;
}

static size_t os_send(const os_process *process, const void *data, size_t size) {
    DWORD moved;
    return WriteFile(process->input, data, (DWORD)size, &moved, NULL) ? moved : 0;
}

/* Also ends any wait on its pipes. */
static void os_kill(const os_process *process) {
    TerminateProcess(process->handle, 1);
    CancelIoEx(process->input, NULL);
    CancelIoEx(process->output, NULL);
}

static void os_reap(const os_process *process) {
    WaitForSingleObject(process->handle, INFINITE);
    CloseHandle(process->handle);
    CloseHandle(process->input);
    CloseHandle(process->output);
}

#else

typedef int os_file;
typedef pthread_mutex_t os_mutex;
typedef pthread_cond_t os_signal;
typedef pthread_t os_thread;
typedef struct {
    int socket;
    uint64_t pid; /* 0 once it has ended. */
} os_process;
#define NO_FILE (-1)
#define THREAD_FUNCTION(name) void *name(void *argument)

static void os_init(os_mutex *mutex, os_signal *signals, int count) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
#ifndef __APPLE__
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
#endif
    pthread_mutex_init(mutex, NULL);
    for (int i = 0; i < count; i++) pthread_cond_init(signals + i, &attributes);
    pthread_condattr_destroy(&attributes);
}

static void os_destroy(os_mutex *mutex, os_signal *signals, int count) {
    pthread_mutex_destroy(mutex);
    for (int i = 0; i < count; i++) pthread_cond_destroy(signals + i);
}

#define os_lock pthread_mutex_lock
#define os_unlock pthread_mutex_unlock
#define os_wake pthread_cond_broadcast
#define os_pid getpid
#define os_close close

static uint64_t os_now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

static void os_wait(os_signal *signal, os_mutex *mutex, uint64_t ms) {
#ifdef __APPLE__
    struct timespec span = {(time_t)(ms / 1000), (long)(ms % 1000) * 1000000};
    pthread_cond_timedwait_relative_np(signal, mutex, &span);
#else
    ms += os_now_ms();
    struct timespec deadline = {(time_t)(ms / 1000), (long)(ms % 1000) * 1000000};
    pthread_cond_timedwait(signal, mutex, &deadline);
#endif
}

/* The thread gets no signal: not the game's, and not the SIGPIPE of a dead sidecar. */
static bool os_start_thread(os_thread *thread, THREAD_FUNCTION((*function)), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = pthread_create(thread, NULL, function, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

static void os_join(os_thread thread) { pthread_join(thread, NULL); }
static const char *os_error(void) { return strerror(errno); }
static bool os_was_denied(void) { return errno == EROFS || errno == EACCES || errno == EPERM; }

/* If the game has closed its standard streams, what it prints must not land in a file of ours. */
static int private_descriptor(int descriptor) {
    if (descriptor < 0) return descriptor;
    int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, 3);
    close(descriptor);
    return moved;
}

/* Makes the file if need be. */
static os_file os_open(const char *folder, const char *name) {
    char path[PATH_BYTES];
    int file = open(join(path, folder, name), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    return file < 3 ? private_descriptor(file) : file;
}

static bool os_write(os_file file, const void *data, size_t size, uint64_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t written = pwrite(file, (const char *)data + done, size - done, (off_t)(offset + done));
        if (written == 0 || (written < 0 && errno != EINTR)) return false;
        if (written > 0) done += (size_t)written;
    }
    return true;
}

static bool os_truncate(os_file file, uint64_t size) { return ftruncate(file, (off_t)size) == 0; }

static bool os_sync(os_file file) {
#ifdef __APPLE__
    if (fcntl(file, F_FULLFSYNC) == 0) return true; /* There, fsync stops at the drive's cache. */
#endif
    return fsync(file) == 0;
}

static void os_sync_folder(const char *folder) {
    int file = open(folder, O_RDONLY | O_CLOEXEC);
    if (file < 0) return;
    os_sync(file);
    close(file);
}

static bool os_try_lock(os_file file) { return flock(file, LOCK_EX | LOCK_NB) == 0; }
static void os_release_lock(os_file file) { flock(file, LOCK_UN); }

/* True if the file is gone. */
static bool os_delete(const char *folder, const char *name) {
    char path[PATH_BYTES];
    return unlink(join(path, folder, name)) == 0 || errno == ENOENT;
}

static bool os_rename(const char *folder, const char *from, const char *to) {
    char old_path[PATH_BYTES], new_path[PATH_BYTES];
    return rename(join(old_path, folder, from), join(new_path, folder, to)) == 0;
}

static void os_make_folder(const char *folder) { mkdir(folder, 0700); }

static uint64_t os_free_bytes(const char *folder) {
    struct statvfs disk;
    return statvfs(folder, &disk) == 0 ? (uint64_t)disk.f_bavail * disk.f_frsize : 0;
}

static bool os_list(const char *folder, file_visitor visit, void *state) {
    DIR *listing = opendir(folder);
    if (!listing) return errno == ENOENT;
    for (const struct dirent *entry; (entry = readdir(listing)) != NULL;) {
        struct stat found;
        if (fstatat(dirfd(listing), entry->d_name, &found, 0) == 0)
            visit(state, entry->d_name, (uint64_t)found.st_size);
    }
    closedir(listing);
    return true;
}

/* A program's path that outlasts a change of the working folder. A bare name is left for the system to look up. */
static const char *os_program(char path[PATH_BYTES], const char *program) {
    char folder[PATH_BYTES];
    bool relative = program[0] != '/' && strchr(program, '/');
    return relative && getcwd(folder, sizeof folder) ? join(path, folder, program) : program;
}

/* The sidecar gets a process group of its own, so that Ctrl-C reaches the game alone. */
static bool os_spawn(os_process *process, const char *program) {
    char *const arguments[] = {(char *)program, (char *)SIDECAR_ARGUMENT, NULL};
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none, all;
    pid_t pid = 0;
    int ends[2];
#ifdef SOCK_CLOEXEC
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return false;
#else
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) return false;
    setsockopt(ends[0], SOL_SOCKET, SO_NOSIGPIPE, &(int){1}, sizeof(int));
#endif
    int ours = private_descriptor(ends[0]), theirs = private_descriptor(ends[1]);
    int error = ours < 0 || theirs < 0 ? EMFILE : posix_spawn_file_actions_init(&actions);
    if (!error) {
        for (int i = 0; i < 3 && !error; i++) error = posix_spawn_file_actions_adddup2(&actions, theirs, i);
        if (!error && !(error = posix_spawnattr_init(&attributes))) {
            sigemptyset(&none);
            sigfillset(&all);
            posix_spawnattr_setsigmask(&attributes, &none);
            posix_spawnattr_setsigdefault(&attributes, &all);
            posix_spawnattr_setflags(&attributes,
                                     POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
            error = posix_spawnp(&pid, program, &actions, &attributes, arguments, environ);
            posix_spawnattr_destroy(&attributes);
        }
        posix_spawn_file_actions_destroy(&actions);
    }
    if (theirs >= 0) close(theirs);
    if (error && ours >= 0) close(ours);
    process->socket = ours;
    process->pid = (uint64_t)pid;
    errno = error;
    return !error;
}

/* The two below return how many bytes have moved, and 0 at the end. */
static size_t os_receive(const os_process *process, void *data, size_t size) {
    ssize_t moved;
    do moved = read(process->socket, data, size);
    while (moved < 0 && errno == EINTR);
    return (size_t)GREATER(moved, 0);
}

static size_t os_send(const os_process *process, const void *data, size_t size) {
    ssize_t moved;
    do moved = write(process->socket, data, size);
    while (moved < 0 && errno == EINTR);
    return (size_t)GREATER(moved, 0);
}

/* Also ends any wait on its socket. If the game has reaped it, the number may be another process's by now. */
static void os_kill(const os_process *process) {
    siginfo_t state;
    if (waitid(P_PID, (id_t)process->pid, &state, WEXITED | WNOHANG | WNOWAIT) == 0)
        kill(-(pid_t)process->pid, SIGKILL);
    shutdown(process->socket, SHUT_RDWR);
}

static void os_reap(const os_process *process) {
    while (waitpid((pid_t)process->pid, NULL, 0) < 0 && errno == EINTR) continue;
    close(process->socket);
}

#endif

/* ======== Values: from the game's types to a row's bytes ======== */

enum { IDENTIFIER = PEERLOOM_TEXT + 1, TIMESTAMP }; /* The dtypes that are no peerloom_type. */
#define LENGTH_BYTES 4
#define COUNT_PREFIX "_count_"
static const size_t type_bytes[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, sizeof(const char *)};

typedef struct {
    const char *name;
    const char *fallback; /* The bytes of its default, or NULL. */
    int dtype;
    size_t count, element_bytes, offset, size; /* In a list, `count` is the elements of one item. */
    size_t max_items;                          /* 0 unless it is a list: a length, then room for that many items. */
    int64_t low;                               /* The range of an integer. */
    uint64_t high;
    bool limited;  /* That range is narrower than its bytes allow. */
    bool compared; /* It counts in telling an idle repeat. */
} field;

/* The fields of a sample, or those of an outcome. */
typedef struct {
    field *fields;
    size_t count, size;
    bool has_lists;
} layout;

typedef struct {
    const char *name, *encoded;
    size_t encoded_size;
    layout row, outcome;
    bool drops_repeats;
} stream_layout;

static peerloom_result refuse(const field *f, const char *format, ...) {
    char problem[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);
    return fail(PEERLOOM_BAD_VALUE, "field '%s' %s", f->name, problem);
}

static bool is_real(int type) { return type >= PEERLOOM_FLOAT16 && type <= PEERLOOM_FLOAT64; }

/* Any number, exactly. `bits` is an integer in two's complement. */
typedef struct {
    double real;
    uint64_t bits;
    bool negative;
} number;

static number read_number(int type, const uint8_t *from) {
    number n = {0, 0, false};
    if (type == PEERLOOM_FLOAT32) {
        float single;
        memcpy(&single, from, 4);
        n.real = single;
    } else if (type == PEERLOOM_FLOAT64) {
        memcpy(&n.real, from, 8);
    } else {
        size_t size = type_bytes[type];
        n.negative = type >= PEERLOOM_INT8 && type <= PEERLOOM_INT64 && from[size - 1] >> 7;
        n.bits = n.negative ? UINT64_MAX : 0;
        memcpy(&n.bits, from, size);
        if (type == PEERLOOM_BOOL) n.bits = n.bits != 0;
        n.real = n.negative ? (double)(int64_t)n.bits : (double)n.bits;
    }
    return n;
}

/* By its bits, since a game may be compiled with -ffast-math. */
static bool is_finite(double real) { return (load64((const uint8_t *)&real) >> 52 & 0x7ff) != 0x7ff; }

/* Rounds to the nearest, and a tie to even. A finite value must fit. */
static uint16_t to_half(double real) {
    uint64_t bits = load64((const uint8_t *)&real), fraction = bits & ((UINT64_C(1) << 52) - 1);
    int exponent = (int)(bits >> 52 & 0x7ff) - 1023;
    uint16_t sign = (uint16_t)(bits >> 48 & 0x8000);
    if (!is_finite(real)) return (uint16_t)(sign | (fraction ? 0x7e00 : 0x7c00));
    if (exponent < -25) return sign;
    int shift = 42 + GREATER(0, -14 - exponent);
    fraction |= UINT64_C(1) << 52;
    fraction = (fraction + (UINT64_C(1) << (shift - 1)) - 1 + (fraction >> shift & 1)) >> shift;
    return (uint16_t)(sign | (((uint64_t)GREATER(0, exponent + 14) << 10) + fraction));
}

static peerloom_result pack_real(const field *f, double real, uint8_t *to) {
    double overflow = f->dtype == PEERLOOM_FLOAT16 ? 65520.0 : 3.4028235677973366e38;
    if (f->dtype == PEERLOOM_FLOAT64) {
        memcpy(to, &real, 8);
    } else if (is_finite(real) && (real >= overflow || real <= -overflow)) {
        return refuse(f, "cannot hold %g: it is too large for float%d", real, 8 * (int)f->element_bytes);
    } else if (f->dtype == PEERLOOM_FLOAT32) {
        float single = (float)real;
        memcpy(to, &single, 4);
    } else {
        uint16_t half = to_half(real);
        memcpy(to, &half, 2);
    }
    return PEERLOOM_OK;
}

static peerloom_result pack_integer(const field *f, int type, number n, uint8_t *to) {
    bool fits = true;
    if (is_real(type)) {
        fits = is_finite(n.real) && n.real >= -9223372036854775808.0 && n.real < 18446744073709551616.0;
        n.negative = n.real < 0;
        n.bits = !fits ? 0 : n.negative ? (uint64_t)(int64_t)n.real : (uint64_t)n.real;
        if (fits && f->dtype != TIMESTAMP && n.real != (n.negative ? (double)(int64_t)n.bits : (double)n.bits))
            return refuse(f, "cannot hold %g: it takes whole numbers", n.real);
    }
    if (fits && (n.negative ? f->low < 0 && (int64_t)n.bits >= f->low : n.bits <= f->high)) {
        memcpy(to, &n.bits, f->element_bytes);
        return PEERLOOM_OK;
    }
    if (f->dtype == TIMESTAMP)
        return refuse(f, "cannot hold %.17g: a timestamp is in seconds since 1970, not milliseconds", n.real);
    return refuse(f, "cannot hold %.17g: it takes from %lld to %llu", n.real, (long long)f->low,
                  (unsigned long long)f->high);
}

/* An identifier is kept as a hash, which sealing replaces by a pseudonym. Empty text means no one. */
static peerloom_result pack_text(const field *f, int type, const uint8_t *from, uint8_t *to) {
    char digits[24];
    const char *text = digits;
    if (type == PEERLOOM_TEXT) {
        memcpy(&text, from, sizeof text);
    } else if (f->dtype == IDENTIFIER && type >= PEERLOOM_INT8 && type <= PEERLOOM_UINT64) {
        number n = read_number(type, from);
        snprintf(digits, sizeof digits, "%s%llu", n.negative ? "-" : "",
                 (unsigned long long)(n.negative ? 0 - n.bits : n.bits));
    } else {
        return refuse(f, f->dtype == IDENTIFIER ? "takes text or an integer" : "takes text");
    }
    if (!text) return refuse(f, "is NULL");
    size_t size = strlen(text);
    memset(to, 0, f->element_bytes);
    if (f->dtype == IDENTIFIER) {
        uint8_t digest[32];
        sha256(text, size, digest);
        write_hex((char *)to, digest, size ? LESSER(f->element_bytes / 2, sizeof digest) : 0);
        return PEERLOOM_OK;
    }
    if (characters(text) == SIZE_MAX) return refuse(f, "takes valid UTF-8");
    if (size > f->element_bytes)
        return refuse(f, "cannot hold %zu bytes of UTF-8: max_bytes is %zu", size, f->element_bytes);
    memcpy(to, text, size);
    return PEERLOOM_OK;
}

/* Whether elements that are of the field's own type can be copied as they are. */
static bool can_copy(const field *f, const uint8_t *from, size_t count) {
    uint8_t most = 0;
    if (!f->limited) return true;
    if (f->element_bytes > 1) return false;
    for (size_t i = 0; i < count; i++) most = GREATER(most, from[i]);
    return most <= f->high;
}

static peerloom_result pack_elements(const field *f, int type, const uint8_t *from, size_t count, uint8_t *to) {
    bool textual = f->dtype == PEERLOOM_TEXT || f->dtype == IDENTIFIER;
    peerloom_result result = PEERLOOM_OK;
    if (!textual && type == f->dtype && can_copy(f, from, count)) {
        memcpy(to, from, count * f->element_bytes);
        return PEERLOOM_OK;
    }
    if (!textual && type == PEERLOOM_TEXT) return refuse(f, "takes numbers, not text");
    if (type == PEERLOOM_FLOAT16) return refuse(f, "is not float16, and only such a field takes PEERLOOM_FLOAT16");
    for (size_t i = 0; i < count && !result; i++, from += type_bytes[type], to += f->element_bytes) {
        if (textual) result = pack_text(f, type, from, to);
        else if (is_real(f->dtype)) result = pack_real(f, read_number(type, from).real, to);
        else result = pack_integer(f, type, read_number(type, from), to);
    }
    return result;
}

static const uint8_t *sample_of(const peerloom_value *v, size_t row) {
    return (const uint8_t *)v->data + row * (v->stride ? v->stride : v->count * type_bytes[v->type]);
}

/* The list whose items a value counts, or NULL. */
static const char *counted_list(const peerloom_value *v) {
    size_t prefix = sizeof COUNT_PREFIX - 1;
    return v->name && strncmp(v->name, COUNT_PREFIX, prefix) == 0 ? v->name + prefix : NULL;
}

/* One sample's list. `counts` is the value that says how many of the given items are used, or NULL for all. */
static peerloom_result pack_list(const field *f, const peerloom_value *v, const peerloom_value *counts, size_t row,
                                 uint8_t *to) {
    uint64_t given = v->count / f->count, items = given;
    if (v->count % f->count) return refuse(f, "must have items of %zu elements, not %zu in all", f->count, v->count);
    if (counts) {
        if (counts->type < PEERLOOM_INT8 || counts->type > PEERLOOM_UINT64 || counts->count != 1 || !counts->data)
            return refuse(f, "needs one integer as %s", counts->name);
        number n = read_number(counts->type, sample_of(counts, row));
        if ((items = n.bits) > given)
            return refuse(f, "has a count of %.0f, and room for %llu items", n.real, (unsigned long long)given);
    }
    if (items > f->max_items)
        return refuse(f, "has %llu items, and max_items is %zu", (unsigned long long)items, f->max_items);
    memset(to, 0, f->size);
    memcpy(to, &items, LENGTH_BYTES);
    return items ? pack_elements(f, v->type, sample_of(v, row), (size_t)items * f->count, to + LENGTH_BYTES)
                 : PEERLOOM_OK;
}

/* The bytes of a packed value, without the room that a list leaves unused. */
static size_t used_bytes(const field *f, const uint8_t *packed) {
    return f->max_items ? LENGTH_BYTES + load32(packed) * f->count * f->element_bytes : f->size;
}

/* Closes up the unused room in some rows, as the spool holds them, and returns their new size. */
static size_t trim_rows(const layout *l, uint8_t *rows, size_t count) {
    size_t size = 0;
    if (!l->has_lists) return count * l->size;
    for (size_t row = 0; row < count; row++)
        for (const field *f = l->fields; f < l->fields + l->count; f++) {
            const uint8_t *packed = rows + row * l->size + f->offset;
            size_t used = used_bytes(f, packed);
            memmove(rows + size, packed, used);
            size += used;
        }
    return size;
}

/* The place of a field, or the layout's count. The search starts at `guess`, since values mostly come in order. */
static size_t find_field(const layout *l, const char *name, size_t guess) {
    for (size_t i = 0; i < l->count; i++, guess++) {
        if (guess >= l->count) guess = 0;
        if (strcmp(l->fields[guess].name, name) == 0) return guess;
    }
    return l->count;
}

/* Whether two names differ by no more than a slip: in the order or case of their letters, or in one letter in four. */
static bool is_misspelling(const char *typed, const char *name) {
    int surplus[256] = {0}, difference = 0;
    for (const uint8_t *p = (const uint8_t *)typed; *p; p++) surplus[*p | 32] += *p != '_';
    for (const uint8_t *p = (const uint8_t *)name; *p; p++) surplus[*p | 32] -= *p != '_';
    for (int i = 0; i < 256; i++) difference += abs(surplus[i]);
    return difference <= (int)LESSER(2, (strlen(typed) + strlen(name)) / 4);
}

/* A field that a call leaves out must not hide a value that was meant for it. */
static peerloom_result check_spelling(const layout *l, const uint8_t *given, const char *undeclared) {
    for (size_t i = 0; i < l->count; i++)
        if (!given[i] && is_misspelling(undeclared, l->fields[i].name))
            return refuse(&l->fields[i], "is missing (is '%.80s' a misspelling?)", undeclared);
    return PEERLOOM_OK;
}

/* Fills the given fields of `samples` rows, sets a byte of `given` for each, and counts the undeclared values. */
static peerloom_result pack_values(const layout *l, const peerloom_value *values, size_t count, size_t samples,
                                   uint8_t *rows, uint8_t *given, uint64_t *undeclared) {
    size_t strays = 0, place = SIZE_MAX;
    peerloom_result result = PEERLOOM_OK;
    if (count && !values) return fail(PEERLOOM_BAD_USE, "values is NULL");
    memset(given, 0, l->count);
    for (size_t i = 0; i < count && !result; i++) {
        const peerloom_value *v = &values[i];
        if (!v->name) return fail(PEERLOOM_BAD_USE, "value %zu has no name", i);
        if ((place = find_field(l, v->name, place + 1)) == l->count) {
            size_t list = counted_list(v) ? find_field(l, counted_list(v), 0) : l->count;
            strays += list == l->count || !l->fields[list].max_items;
            continue;
        }
        const field *f = &l->fields[place];
        if (given[place]++) return refuse(f, "is given twice");
        if (v->type < PEERLOOM_BOOL || v->type > PEERLOOM_TEXT) return refuse(f, "is given with no peerloom_type");
        if (!f->max_items && v->count != f->count)
            return refuse(f, "must have %zu elements, not %zu", f->count, v->count);
        if (!v->data && v->count && samples) return refuse(f, "is NULL");
        const peerloom_value *counts = NULL;
        for (const peerloom_value *other = values; f->max_items && other < values + count; other++)
            if (counted_list(other) && strcmp(counted_list(other), f->name) == 0) counts = other;
        for (size_t row = 0; row < samples && !result; row++) {
            uint8_t *to = rows + row * l->size + f->offset;
            result = f->max_items ? pack_list(f, v, counts, row, to)
                                  : pack_elements(f, v->type, sample_of(v, row), f->count, to);
        }
    }
    for (size_t i = 0; strays && i < count && !result; i++)
        if (find_field(l, values[i].name, i) == l->count) result = check_spelling(l, given, values[i].name);
    *undeclared += strays;
    return result;
}

static peerloom_result pack_defaults(const layout *l, const uint8_t *given, size_t samples, uint8_t *rows) {
    for (size_t i = 0; i < l->count; i++) {
        const field *f = &l->fields[i];
        if (given[i]) continue;
        if (!f->fallback) return refuse(f, "is missing");
        for (size_t row = 0; row < samples; row++) memcpy(rows + row * l->size + f->offset, f->fallback, f->size);
    }
    return PEERLOOM_OK;
}

/* A map of the fields that are given. `packed` is a row and then its `given` bytes, or NULL. */
static void put_fields(buffer *b, const char *key, const layout *l, const uint8_t *packed) {
    size_t count = 0;
    for (size_t i = 0; packed && i < l->count; i++) count += packed[l->size + i];
    put_key(b, key, MP_MAP, count);
    for (size_t i = 0; packed && i < l->count; i++) {
        const field *f = &l->fields[i];
        if (packed[l->size + i]) put_key_bytes(b, f->name, packed + f->offset, used_bytes(f, packed + f->offset));
    }
}

/* ======== The node ======== */

#define EPISODES_MAX 16384 /* Past it the oldest is abandoned, so a game that forgets to end them leaks nothing. */
#define MODELS_MAX 256
#define PLAYER_LENGTH_MAX 1024
#define HASH_DIGITS 64
#define NO_REASON (-1)

typedef struct {
    peerloom_episode id; /* A serial number times EPISODES_MAX, plus its place in the node. 0 in a free place. */
    size_t next_free;
    const stream_layout *stream;
    char *player;
    bool bot;
    uint64_t label;    /* Of the piece that is being written, less the record's kind. 0 between pieces. */
    uint64_t epoch;    /* The node's, when its context was last written. */
    uint8_t *outcome;  /* A row, then a byte for each field that says whether it is set. */
    uint8_t *previous; /* The piece's last row, if the stream drops repeats. */
    bool has_previous;
} episode_state;

/* A record that found no room, and goes before any new piece of an episode. */
typedef struct owed_record {
    struct owed_record *next;
    uint64_t label;
    buffer record;
    char *player;
} owed_record;

typedef struct {
    char name[72], in_use[HASH_DIGITS + 1], assigned[HASH_DIGITS + 1];
    char *inputs, *outputs;
    uint64_t request; /* Counts changes of those two, so that an answer to older ones is not taken. */
    uint8_t unit[64];
    size_t unit_size;
    peerloom_model newest;
} followed_model;

enum { VALUE_DEFAULT, VALUE_NUMBER, VALUE_TEXT };

#define VALUE_KEY_PREFIX "value:"

typedef struct {
    char key[72]; /* The name, behind the prefix that it has in a context. */
    char text[PEERLOOM_VALUE_BYTES];
    uint64_t kind, number; /* The bits of a double. */
    uint8_t unit[64];
    size_t unit_size;
    bool counted; /* It has a unit, and the game has read it. */
} assigned_value;

typedef struct {
    os_file file;
    uint64_t size; /* How much may be written to it. */
    char name[NAME_BYTES];
} segment;

enum { CHANGED, NUDGED, SIGNALS };

struct peerloom_node {
    os_mutex mutex;
    os_signal signals[SIGNALS];
    os_thread threads[2];
    int thread_count;
    bool nudged, closing, stopped, forked;
    peerloom_node *next;      /* Among the open nodes of this process. */
    peerloom_options options; /* Its text is kept below. */
    char *network, *sidecar, *home, *build, *ticket;
    peerloom_status status;

    /* From the first sidecar's greeting, which they point into. They never change. */
    uint8_t *greeting;
    const char *spool_folder, *lock_folder, *seed;
    bool read_only, greeted;
    uint64_t spool_bytes, gather_bytes, segment_bytes, schema_version;
    stream_layout *streams;
    size_t stream_count;

    /* The spool. */
    os_file lock, retired; /* A filled segment is retired, for the speaker to close. */
    int blocked;           /* Why this process may not write the home, or NO_REASON. */
    int shortage;          /* Why no more space can be claimed, when none can. */
    segment current, spare;
    bool current_is_empty_file, consent_is_stored, folder_is_unsynced;
    uint64_t number, offset, claimed, claimable, written, flushed, backlog, draws;

    /* Episodes and models. */
    episode_state *episodes;
    size_t episode_places, first_free;
    uint64_t serial, epoch;
    owed_record *owed, **owed_end;
    buffer rows, record, context;
    followed_model *models;
    size_t model_count;
    assigned_value *values;
    size_t value_count;

    /* The sidecar. Each request has a counter, and the sidecar names the last that it has met. */
    os_process process;
    bool speaking, asking, listening, sidecar_erasing;
    uint64_t wakes, flushes, erasures, questions, leave_within_ms;
    uint64_t flushes_done, flushes_withheld, erasures_done, questions_done;
    const char *question, *question_player;
    const buffer *question_details;
    buffer recalled; /* The last answer, as bytes. */
    int64_t answer_result;
    char answer[sizeof last_error];
};

static void nudge(peerloom_node *n) {
    n->nudged = true;
    os_wake(&n->signals[NUDGED]);
}

static uint64_t ask_for(peerloom_node *n, uint64_t *counter) {
    nudge(n);
    return ++*counter;
}

/* Waits for a change. False if the deadline has passed. */
static bool await_change(peerloom_node *n, uint64_t deadline_ms) {
    uint64_t now_ms = os_now_ms();
    if (now_ms < deadline_ms) os_wait(&n->signals[CHANGED], &n->mutex, LESSER(deadline_ms - now_ms, 60000));
    return now_ms < deadline_ms;
}

/* The sidecar gives a random seed, so no system's source of randomness is needed here. */
static void draw(peerloom_node *n, uint8_t random[32]) {
    uint8_t input[40];
    n->draws++;
    memcpy(input, n->seed, 32);
    memcpy(input + 32, &n->draws, 8);
    sha256(input, sizeof input, random);
}

static void draw_name(peerloom_node *n, char name[NAME_BYTES], const char *prefix, size_t bytes, const char *suffix) {
    uint8_t random[32];
    char digits[17] = {0};
    draw(n, random);
    write_hex(digits, random, bytes);
    snprintf(name, NAME_BYTES, "%s%s%s", prefix, digits, suffix);
}

/* ======== The spool ======== */

#define SPOOL_MAGIC "PLSPOOL\2"
#define MAGIC_BYTES 8
#define HEAD_BYTES 20
#define LEAVE_FREE_BYTES (128 * MIB) /* For the game's saves, and for sealing. */
enum { KIND_SESSION = 1, KIND_BEGIN, KIND_CONTEXT, KIND_ROWS, KIND_END };

static int refusal(const peerloom_node *n) {
    return !n->status.consent ? PEERLOOM_NO_CONSENT : n->blocked != NO_REASON ? n->blocked : n->shortage;
}

/* After a system call has failed. The next survey of the spool allows another try. */
static bool run_short(peerloom_node *n) {
    n->shortage = os_was_denied() ? PEERLOOM_READ_ONLY : PEERLOOM_DISK_FULL;
    n->claimable = 0;
    return false;
}

static void discard(const peerloom_node *n, segment *s) {
    if (s->file == NO_FILE) return;
    os_close(s->file);
    os_delete(n->spool_folder, s->name);
    s->file = NO_FILE;
}

/* Starts the next segment. If the speaker has no spare ready, an empty file does, where appending is slower. */
static bool turn(peerloom_node *n, uint64_t needed_bytes) {
    segment next = {NO_FILE, GREATER(needed_bytes, n->segment_bytes), ""};
    bool spared = n->spare.file != NO_FILE && n->spare.size >= needed_bytes;
    char prefix[24];
    if (n->blocked != NO_REASON || (!spared && n->claimed + next.size > n->claimable)) return false;
    snprintf(prefix, sizeof prefix, "%012llu-", (unsigned long long)++n->number);
    draw_name(n, next.name, prefix, 4, ".spool");
    if (spared && os_rename(n->spool_folder, n->spare.name, next.name)) {
        next.file = n->spare.file;
        next.size = n->spare.size;
        n->spare.file = NO_FILE;
    } else {
        if (spared) discard(n, &n->spare);
        spared = false;
        next.file = os_open(n->spool_folder, next.name);
        n->claimed += next.size;
    }
    if (next.file == NO_FILE || !os_write(next.file, SPOOL_MAGIC, MAGIC_BYTES, 0)) {
        run_short(n);
        discard(n, &next);
        return false;
    }
    if (n->retired != NO_FILE) os_close(n->retired);
    n->retired = n->current.file;
    if ((n->backlog += n->offset) >= n->gather_bytes) {
        n->backlog = 0;
        n->wakes++;
    }
    n->current = next;
    n->current_is_empty_file = !spared;
    n->offset = MAGIC_BYTES;
    nudge(n);
    return true;
}

/* `record` has room for a head before its payload. It is one write, so it outlives the process once this returns. */
static bool append(peerloom_node *n, uint64_t label, uint8_t *record, size_t payload_size) {
    uint32_t length = (uint32_t)payload_size;
    uint64_t size = HEAD_BYTES + payload_size;
    if (n->offset + size > n->current.size && !turn(n, size + MAGIC_BYTES)) return false;
    uint64_t checksum = xxh3(record + HEAD_BYTES, payload_size, label);
    memcpy(record, &label, 8);
    memcpy(record + 8, &length, 4);
    memcpy(record + 12, &checksum, 8);
    if (!os_write(n->current.file, record, (size_t)size, n->offset)) {
        run_short(n);
        os_truncate(n->current.file, n->offset);
        n->current.size = 0;
        return false;
    }
    n->offset += size;
    n->written += size;
    return true;
}

static buffer *start_record(buffer *b) {
    clear(b);
    extend(b, HEAD_BYTES);
    return b;
}

static bool append_buffer(peerloom_node *n, uint64_t label, buffer *b) {
    return !b->failed && append(n, label, b->data, b->size - HEAD_BYTES);
}

static void drop_first_owed(peerloom_node *n) {
    owed_record *first = n->owed;
    n->owed = first->next;
    if (!n->owed) n->owed_end = &n->owed;
    free(first->record.data);
    free(first->player);
    free(first);
}

/* Writes what found no room earlier. False if some of it still waits. */
static bool catch_up(peerloom_node *n) {
    while (n->owed && (n->owed->record.failed || append_buffer(n, n->owed->label, &n->owed->record)))
        drop_first_owed(n);
    return !n->owed;
}

/* Appends `n->record` now, or else when there is room. With no memory it is lost, and its episode counts as abandoned
 * when the game next starts. */
static void append_in_time(peerloom_node *n, uint64_t label, const char *player) {
    if (n->record.failed || (catch_up(n) && append_buffer(n, label, &n->record))) return;
    owed_record *owed = (owed_record *)calloc(1, sizeof *owed);
    if (!owed) return;
    owed->label = label;
    put(&owed->record, n->record.data, n->record.size);
    owed->record.failed |= !keep_text(&owed->player, player);
    *n->owed_end = owed;
    n->owed_end = &owed->next;
}

static bool ends_with(const char *text, const char *suffix) {
    return strlen(text) >= strlen(suffix) && strcmp(text + strlen(text) - strlen(suffix), suffix) == 0;
}

typedef struct {
    const char *folder_to_tidy; /* If set, what a killed game left half written is deleted. */
    uint64_t held_bytes, last_number;
} spool_listing;

static void list_file(void *state, const char *name, uint64_t bytes) {
    spool_listing *listing = (spool_listing *)state;
    if (name[0] == '.' && ends_with(name, ".part")) {
        if (listing->folder_to_tidy) os_delete(listing->folder_to_tidy, name);
        else listing->held_bytes += bytes;
    } else if (ends_with(name, ".spool") && strspn(name, "0123456789") == 12) {
        uint64_t found = strtoull(name, NULL, 10);
        listing->held_bytes += bytes;
        listing->last_number = GREATER(listing->last_number, found);
    }
}

/* Finds out how much more the spool may take. It lets go of the mutex meanwhile. */
static void survey(peerloom_node *n) {
    uint64_t claimed = n->claimed, unwritten = n->current.size - LESSER(n->current.size, n->offset);
    spool_listing listing = {NULL, n->current_is_empty_file ? unwritten : 0, 0};
    os_unlock(&n->mutex);
    os_make_folder(n->spool_folder);
    bool listed = os_list(n->spool_folder, list_file, &listing);
    uint64_t available = os_free_bytes(n->spool_folder), held = listing.held_bytes;
    os_lock(&n->mutex);
    /* The spool leaves twice its own size free, up to LEAVE_FREE_BYTES. */
    uint64_t on_disk =
        GREATER(available - LESSER(available, LEAVE_FREE_BYTES), (available - LESSER(available, 2 * held)) / 3);
    uint64_t in_quota = n->spool_bytes - LESSER(n->spool_bytes, held);
    n->shortage = in_quota <= on_disk ? PEERLOOM_SPOOL_FULL : PEERLOOM_DISK_FULL;
    n->claimable = listed ? claimed + LESSER(on_disk, in_quota) : 0;
    if (available < unwritten + (n->spare.file == NO_FILE ? 0 : n->spare.size)) {
        n->current.size = 0; /* A file system that copies on write would take the last of the disk for it. */
        discard(n, &n->spare);
    }
}

/* Zeros claim the disk space, and put the pages in the system's cache. It lets go of the mutex meanwhile. */
static void prepare_spare(peerloom_node *n) {
    segment spare = {NO_FILE, n->segment_bytes, ""};
    const size_t step = 1 << 16;
    if (n->spare.file != NO_FILE || n->claimed + spare.size > n->claimable) return;
    n->claimed += spare.size;
    draw_name(n, spare.name, ".", 8, ".part");
    os_unlock(&n->mutex);
    void *zeros = calloc(1, step);
    spare.file = zeros ? os_open(n->spool_folder, spare.name) : NO_FILE;
    for (uint64_t at = 0; spare.file != NO_FILE && at < spare.size; at += step)
        if (!os_write(spare.file, zeros, (size_t)LESSER(step, spare.size - at), at)) discard(n, &spare);
    free(zeros);
    os_lock(&n->mutex);
    n->spare = spare;
}

/* Consent is a file's presence, so that a full disk cannot stand in the way of withdrawing it. */
static bool store_consent(peerloom_node *n) {
    if (n->status.consent) {
        os_make_folder(n->spool_folder);
        os_file file = os_open(n->spool_folder, "consent");
        n->consent_is_stored = file != NO_FILE;
        if (file != NO_FILE) os_close(file);
    } else {
        n->consent_is_stored = os_delete(n->spool_folder, "consent");
    }
    n->folder_is_unsynced = true;
    n->wakes += n->consent_is_stored;
    return n->consent_is_stored;
}

/* Becomes the one game that records into the home, if nothing stands in the way. It lets go of the mutex meanwhile. */
static void claim_home(peerloom_node *n) {
    spool_listing listing = {n->spool_folder, 0, 0};
    int obstacle = NO_REASON;
    if (!n->lock_folder[0]) return;
    os_unlock(&n->mutex);
    os_make_folder(n->lock_folder);
    os_file lock = os_open(n->lock_folder, "game.lock");
    if (lock == NO_FILE) obstacle = os_was_denied() ? PEERLOOM_READ_ONLY : PEERLOOM_DISK_FULL;
    else if (!os_try_lock(lock)) obstacle = PEERLOOM_HOME_IN_USE;
    else if (!n->read_only && !os_list(n->spool_folder, list_file, &listing)) obstacle = PEERLOOM_READ_ONLY;
    os_lock(&n->mutex);
    if (obstacle == NO_REASON && !n->read_only) {
        survey(n);
        if (!store_consent(n) && !n->status.consent) obstacle = PEERLOOM_READ_ONLY; /* Or old play would be sent. */
    }
    if (obstacle == NO_REASON) n->lock = lock;
    else if (lock != NO_FILE) os_close(lock);
    if (n->read_only || (n->blocked = obstacle) != NO_REASON) return;
    n->number = listing.last_number;
    if (n->number) { /* What an earlier game left open was abandoned. */
        start_record(&n->record);
        append_in_time(n, KIND_SESSION, NULL);
    }
    n->flushed = n->written;
}

/* The slow work that recording leaves to the speaker. It lets go of the mutex meanwhile. */
static void maintain(peerloom_node *n) {
    if (n->lock == NO_FILE) claim_home(n);
    if (n->blocked != NO_REASON) return;
    if (!n->consent_is_stored) store_consent(n);
    os_file retired = n->retired;
    bool unsynced = n->folder_is_unsynced;
    n->retired = NO_FILE;
    n->folder_is_unsynced = false;
    survey(n);
    if (n->status.consent) prepare_spare(n);
    catch_up(n);
    os_unlock(&n->mutex);
    if (retired != NO_FILE) os_close(retired);
    if (unsynced) os_sync_folder(n->spool_folder);
    os_lock(&n->mutex);
}

/* Leaves the sidecar a lasting request to erase what is recorded so far. It lets go of the mutex meanwhile. */
static peerloom_result store_erasure(peerloom_node *n, const char *player) {
    char partial[NAME_BYTES], name[NAME_BYTES], start[24];
    buffer request = {NULL, 0, 0, false};
    put_head(&request, MP_MAP, 3);
    put_key_text(&request, "player", NULL);
    put_key_text(&request, "player_name", player);
    put_key(&request, "until", n->blocked == NO_REASON ? MP_ARRAY : MP_NIL, 2);
    if (n->blocked == NO_REASON) {
        snprintf(start, sizeof start, "%012llu", (unsigned long long)n->number + 1);
        put_text(&request, n->current.file == NO_FILE ? start : n->current.name);
        put_head(&request, MP_UINT, n->offset);
    }
    draw_name(n, partial, ".", 8, ".part");
    draw_name(n, name, "", 8, ".forget");
    os_unlock(&n->mutex);
    os_make_folder(n->spool_folder);
    os_file file = request.failed ? NO_FILE : os_open(n->spool_folder, partial);
    bool whole = file != NO_FILE && os_write(file, request.data, request.size, 0) && os_sync(file);
    if (file != NO_FILE) os_close(file);
    peerloom_result result = PEERLOOM_OK;
    if (!whole || !os_rename(n->spool_folder, partial, name)) {
        result = fail(PEERLOOM_SYSTEM_ERROR,
                      "the request to be forgotten could not be stored, and must be made again: %s", os_error());
        os_delete(n->spool_folder, partial);
    }
    os_sync_folder(n->spool_folder);
    free(request.data);
    os_lock(&n->mutex);
    return result;
}

/* ======== Episodes ========
 *
 * What is stored under one episode id has no gaps. When a row cannot be stored, the episode is cut: what came before
 * ends as truncated, and what comes after is a new piece with a new id. */

#define CHUNK_BYTES 32768 /* Of a batch, in one record. It bounds what damage can take. */

static const buffer *context_of(peerloom_node *n, bool bot) {
    buffer *b = &n->context;
    size_t used = 0, assigned = 0, units = 0;
    const followed_model *m = n->models;
    for (size_t i = 0; i < n->model_count; i++) {
        used += m[i].in_use[0] != 0;
        assigned += m[i].assigned[0] != 0;
        units += m[i].unit_size != 0;
    }
    for (size_t i = 0; i < n->value_count; i++) units += n->values[i].counted;
    clear(b);
    put_head(b, MP_MAP, 6);
    put_key_text(b, "build", n->build);
    put_key_flag(b, "bot", bot);
    put_key(b, "versions", MP_MAP, used);
    for (size_t i = 0; i < n->model_count; i++)
        if (m[i].in_use[0]) put_key_text(b, m[i].name, m[i].in_use);
    put_key(b, "fallback", MP_ARRAY, n->model_count - used);
    for (size_t i = 0; i < n->model_count; i++)
        if (!m[i].in_use[0]) put_text(b, m[i].name);
    put_key(b, "assigned", MP_MAP, assigned);
    for (size_t i = 0; i < n->model_count; i++)
        if (m[i].assigned[0]) put_key_text(b, m[i].name, m[i].assigned);
    put_key(b, "units", MP_MAP, units);
    for (size_t i = 0; i < n->model_count; i++)
        if (m[i].unit_size) put_key_bytes(b, m[i].name, m[i].unit, m[i].unit_size);
    for (size_t i = 0; i < n->value_count; i++)
        if (n->values[i].counted) put_key_bytes(b, n->values[i].key, n->values[i].unit, n->values[i].unit_size);
    return b;
}

static void put_ending(buffer *b, int ending, const stream_layout *s, const uint8_t *last, const uint8_t *outcome) {
    static const char *const names[] = {"terminated", "truncated", "abandoned"};
    put_head(start_record(b), MP_MAP, 3);
    put_key_text(b, "end", names[ending]);
    put_fields(b, "final", s ? &s->row : NULL, last);
    put_fields(b, "outcome", s ? &s->outcome : NULL, outcome);
}

/* Ends the piece that is being written, if there is one. */
static void cut(peerloom_node *n, episode_state *e, int ending, const uint8_t *last, const uint8_t *outcome) {
    if (!e->label) return;
    put_ending(&n->record, ending, e->stream, last, outcome);
    append_in_time(n, e->label | KIND_END, e->player);
    e->label = e->epoch = 0;
    e->has_previous = false;
}

/* Writes what must come before the episode's next rows: its beginning, or a context that has changed. */
static bool make_ready(peerloom_node *n, episode_state *e) {
    static const uint8_t device_player[16] = {0};
    uint8_t id[32];
    if (e->epoch == n->epoch) return true;
    if (!n->status.consent || n->blocked != NO_REASON || (!e->label && !catch_up(n))) return false;
    const buffer *context = context_of(n, e->bot);
    buffer *b = start_record(&n->record);
    b->failed |= context->failed;
    if (e->label) {
        put(b, context->data, context->size);
        if (!append_buffer(n, e->label | KIND_CONTEXT, b)) {
            cut(n, e, PEERLOOM_TRUNCATED, NULL, NULL);
            return false;
        }
    } else {
        uint64_t label = 0;
        draw(n, id);
        for (int i = 0; i < 7; i++) label = (label | id[i]) << 8;
        put_head(b, MP_MAP, 6);
        put_key_bytes(b, "episode", id, 16);
        put_key_bytes(b, "player", device_player, 16);
        put_key_text(b, "player_name", e->player);
        put_key(b, "schema_version", MP_UINT, n->schema_version);
        put_key_bytes(b, "stream", e->stream->encoded, e->stream->encoded_size);
        put_key_bytes(b, "context", context->data, context->size);
        if (!append_buffer(n, label | KIND_BEGIN, b)) return false;
        e->label = label;
    }
    e->epoch = n->epoch;
    return true;
}

/* Moves the rows that do not repeat the one before to the front, and returns their number. */
static size_t drop_repeats(episode_state *e, uint8_t *rows, size_t count) {
    const layout *l = &e->stream->row;
    size_t kept = 0;
    for (size_t row = 0; row < count; row++) {
        const uint8_t *next = rows + row * l->size;
        bool repeats = e->has_previous;
        for (const field *f = l->fields; repeats && f < l->fields + l->count; f++)
            repeats = !f->compared || memcmp(next + f->offset, e->previous + f->offset, f->size) == 0;
        if (repeats) continue;
        memcpy(e->previous, next, l->size);
        memcpy(rows + kept++ * l->size, e->previous, l->size);
        e->has_previous = true;
    }
    return kept;
}

/* The bytes before `rows` are overwritten by the record's head. */
static bool write_rows(peerloom_node *n, episode_state *e, uint8_t *rows, size_t count) {
    if (make_ready(n, e)) {
        size_t kept = e->previous ? drop_repeats(e, rows, count) : count;
        n->status.dropped[PEERLOOM_IDLE_REPEAT] += count - kept;
        count = kept;
        if (!count || append(n, e->label | KIND_ROWS, rows - HEAD_BYTES, trim_rows(&e->stream->row, rows, count))) {
            n->status.samples += count;
            return true;
        }
        cut(n, e, PEERLOOM_TRUNCATED, NULL, NULL);
    }
    n->status.dropped[refusal(n)] += count;
    return false;
}

static void free_episode(peerloom_node *n, episode_state *e) {
    free(e->player);
    free(e->outcome);
    free(e->previous);
    memset(e, 0, sizeof *e);
    e->next_free = n->first_free;
    n->first_free = (size_t)(e - n->episodes);
    n->status.open_episodes--;
}

/* A free place for an episode, or NULL. */
static episode_state *new_episode(peerloom_node *n) {
    if (n->status.open_episodes == EPISODES_MAX) {
        episode_state *oldest = n->episodes;
        for (size_t i = 1; i < EPISODES_MAX; i++)
            if (n->episodes[i].id < oldest->id) oldest = &n->episodes[i];
        cut(n, oldest, PEERLOOM_ABANDONED, NULL, NULL);
        free_episode(n, oldest);
    } else if (n->status.open_episodes == n->episode_places) {
        size_t places = GREATER(16, 2 * n->episode_places);
        episode_state *more = (episode_state *)realloc(n->episodes, places * sizeof *more);
        if (!more) return NULL;
        memset(more + n->episode_places, 0, (places - n->episode_places) * sizeof *more);
        for (size_t i = n->episode_places; i < places; i++) more[i].next_free = i + 1;
        n->first_free = n->episode_places;
        n->episodes = more;
        n->episode_places = places;
    }
    episode_state *e = &n->episodes[n->first_free];
    e->id = ++n->serial * EPISODES_MAX + n->first_free;
    n->first_free = e->next_free;
    n->status.open_episodes++;
    return e;
}

static bool is_player(const char *wanted, const char *player) {
    return !wanted || (player && strcmp(wanted, player) == 0);
}

/* Drops what the spool does not hold yet of a player. */
static void forget_unwritten(peerloom_node *n, const char *player) {
    for (size_t i = 0; i < n->episode_places; i++) {
        episode_state *e = &n->episodes[i];
        if (e->id && is_player(player, e->player))
            memset(e->outcome, 0, e->stream->outcome.size + e->stream->outcome.count);
    }
    for (owed_record *owed = n->owed; owed; owed = owed->next)
        if (owed->label != KIND_SESSION && is_player(player, owed->player))
            put_ending(&owed->record, PEERLOOM_ABANDONED, NULL, NULL, NULL);
}

/* ======== The sidecar ======== */

#define PIPE_FORMAT 1
#define PIPE_MARK "PEERLOOM PIPE 1\n"
#define MESSAGE_BYTES_MAX (1024 * MIB)
#define START_TIMEOUT_MS 60000 /* A virus scanner may read all of the sidecar before its first run. */
enum { REFUSAL = 1, GREETING, REPORT };

static followed_model *find_model(const peerloom_node *n, const char *name) {
    for (size_t i = 0; name && i < n->model_count; i++)
        if (strcmp(n->models[i].name, name) == 0) return &n->models[i];
    return NULL;
}

static void put_key_raw_text(buffer *b, const char *key, const char *text) {
    put_key_bytes(b, key, text, text ? strlen(text) : 0);
}

/* The game's whole state, so that a restarted sidecar needs only the latest message. */
static void put_state(buffer *b, const peerloom_node *n, const peerloom_status *status) {
    clear(b);
    extend(b, 4);
    put_head(b, MP_MAP, 22);
    put_key(b, "format", MP_UINT, PIPE_FORMAT);
    put_key(b, "pid", MP_UINT, (uint64_t)os_pid());
    put_key_raw_text(b, "network", n->network);
    put_key_raw_text(b, "home", n->home);
    put_key(b, "spool_bytes", MP_UINT, n->options.spool_bytes);
    put_key(b, "outbox_bytes", MP_UINT, n->options.outbox_bytes);
    put_key(b, "seal_after_ms", MP_UINT, n->options.seal_after_ms);
    put_key_raw_text(b, "ticket", n->ticket);
    put_key_raw_text(b, "locked", n->lock == NO_FILE ? NULL : n->lock_folder);
    put_key(b, "wakes", MP_UINT, n->wakes);
    put_key(b, "flushes", MP_UINT, n->flushes);
    put_key(b, "erasures", MP_UINT, n->erasures);
    put_key(b, "leave_within_ms", MP_UINT, n->leave_within_ms);
    put_key(b, "questions", MP_UINT, n->questions);
    put_key_text(b, "question", n->question);
    put_key_text(b, "player", n->question_player);
    const buffer *details = n->question_details;
    put_key_bytes(b, "details", details ? details->data : NULL, details ? details->size : 0);
    put_key_flag(b, "consent", status->consent);
    put_key(b, "restarts", MP_UINT, status->sidecar_restarts);
    put_key(b, "counts", MP_ARRAY, 2);
    put_head(b, MP_UINT, status->samples);
    put_head(b, MP_UINT, status->open_episodes);
    put_key(b, "dropped", MP_ARRAY, PEERLOOM_REASONS);
    for (int i = 0; i < PEERLOOM_REASONS; i++) put_head(b, MP_UINT, status->dropped[i]);
    put_key(b, "models", MP_MAP, n->model_count);
    for (size_t i = 0; i < n->model_count; i++) {
        const followed_model *m = &n->models[i];
        put_key(b, m->name, MP_MAP, 4);
        put_key(b, "request", MP_UINT, m->request);
        put_key_text(b, "inputs", m->inputs);
        put_key_text(b, "outputs", m->outputs);
        put_key_text(b, "in_use", m->in_use);
    }
    uint32_t size = (uint32_t)(b->size - 4);
    if (!b->failed) memcpy(b->data, &size, 4);
}

static bool send_all(const os_process *process, const uint8_t *data, size_t size) {
    for (size_t moved; size; data += moved, size -= moved)
        if ((moved = os_send(process, data, size)) == 0) return false;
    return true;
}

static bool receive_all(const os_process *process, uint8_t *data, size_t size) {
    for (size_t moved; size; data += moved, size -= moved)
        if ((moved = os_receive(process, data, size)) == 0) return false;
    return true;
}

static THREAD_FUNCTION(speak) {
    peerloom_node *n = (peerloom_node *)argument;
    buffer state = {NULL, 0, 0, false};
    peerloom_status status;
    uint64_t status_due_ms = 0;
    os_lock(&n->mutex);
    while (!n->stopped) {
        n->nudged = false;
        if (n->greeted && !n->closing) maintain(n);
        /* The sidecar writes each new status to disk, so it gets one a second unless somebody waits for it. */
        if (!status_due_ms || os_now_ms() >= status_due_ms || n->flushes > n->flushes_done || n->closing) {
            status = n->status;
            status_due_ms = os_now_ms() + 1000;
        }
        put_state(&state, n, &status);
        if (n->process.pid && !state.failed) {
            os_process process = n->process;
            n->speaking = true;
            os_unlock(&n->mutex);
            send_all(&process, state.data, state.size); /* If it has died, its successor will be told. */
            os_lock(&n->mutex);
            n->speaking = false;
            os_wake(&n->signals[CHANGED]);
        }
        bool short_of_room = n->status.consent && n->blocked == NO_REASON && n->spare.file == NO_FILE;
        if (!n->nudged) os_wait(&n->signals[NUDGED], &n->mutex, short_of_room ? 250 : 1000);
    }
    os_unlock(&n->mutex);
    free(state.data);
    return 0;
}

static void take_layout(reader *r, layout *l) {
    size_t count = take_count(r), default_size;
    l->fields = (field *)calloc(count + 1, sizeof *l->fields);
    r->failed |= !l->fields;
    while (l->count < count && !r->failed) {
        field *f = &l->fields[l->count++];
        f->name = take_text(r);
        f->dtype = (int)take_number(r);
        f->count = (size_t)take_number(r);
        f->element_bytes = (size_t)take_number(r);
        f->max_items = (size_t)take_number(r);
        f->low = (int64_t)take_number(r);
        f->high = take_number(r);
        f->limited = take_number(r);
        f->compared = take_number(r);
        f->fallback = take_bytes(r, &default_size);
        f->size = f->count * f->element_bytes;
        if (f->max_items) f->size = LENGTH_BYTES + f->max_items * f->size;
        l->has_lists |= f->max_items != 0;
        f->offset = l->size;
        l->size += f->size;
        if (default_size != f->size) f->fallback = NULL;
    }
}

static assigned_value *find_value(const peerloom_node *n, const char *name) {
    for (size_t i = 0; i < n->value_count; i++)
        if (strcmp(n->values[i].key + strlen(VALUE_KEY_PREFIX), name) == 0) return &n->values[i];
    return NULL;
}

/* The list replaces the one before. A value stays counted for as long as its unit is the same. */
static void take_values(peerloom_node *n, reader *r) {
    size_t count = take_count(r);
    assigned_value *values = count ? (assigned_value *)calloc(count, sizeof *values) : NULL;
    r->failed |= count && !values;
    for (size_t i = 0; values && i < count && !r->failed; i++) {
        assigned_value *v = &values[i];
        const char *name = take_text(r);
        const assigned_value *before = find_value(n, name);
        snprintf(v->key, sizeof v->key, VALUE_KEY_PREFIX "%s", name);
        v->kind = take_number(r);
        v->number = take_number(r);
        snprintf(v->text, sizeof v->text, "%s", take_text(r));
        const char *unit = take_bytes(r, &v->unit_size);
        if (v->unit_size > sizeof v->unit) v->unit_size = 0;
        memcpy(v->unit, unit, v->unit_size);
        v->counted = before && before->counted && memcmp(before->unit, v->unit, sizeof v->unit) == 0;
    }
    if (r->failed) {
        free(values);
        return;
    }
    n->epoch += n->value_count != 0;
    free(n->values);
    n->values = values;
    n->value_count = count;
}

static void take_greeting(peerloom_node *n, reader *r) {
    size_t seed_size, largest_row = 0;
    r->failed |= !keep_text(&n->network, take_text(r));
    r->failed |= !keep_text(&n->home, take_text(r));
    n->spool_folder = take_text(r);
    n->lock_folder = take_text(r);
    n->read_only = take_number(r);
    n->seed = take_bytes(r, &seed_size);
    n->spool_bytes = take_number(r);
    n->gather_bytes = take_number(r);
    n->schema_version = take_number(r);
    size_t count = take_count(r);
    n->streams = (stream_layout *)calloc(count + 1, sizeof *n->streams);
    r->failed |= !n->streams || seed_size != 32;
    while (n->stream_count < count && !r->failed) {
        stream_layout *s = &n->streams[n->stream_count++];
        s->name = take_text(r);
        s->encoded = take_bytes(r, &s->encoded_size);
        take_layout(r, &s->row);
        take_layout(r, &s->outcome);
        for (size_t i = 0; i < s->row.count; i++) s->drops_repeats |= s->row.fields[i].compared;
        largest_row = GREATER(largest_row, s->row.size);
    }
    /* At least 256 rows, so that a spare is ready long before a game that records frames needs it. */
    n->segment_bytes = LESSER(LESSER(GREATER(MIB, 256 * (uint64_t)largest_row), 32 * MIB), n->spool_bytes / 8);
    take_values(n, r);
}

static void take_model(peerloom_node *n, reader *r) {
    followed_model *m = find_model(n, take_text(r));
    uint64_t request = take_number(r);
    const char *version = take_text(r), *path = take_text(r), *assigned = take_text(r);
    size_t unit_size;
    const char *unit = take_bytes(r, &unit_size);
    if (r->failed || !m || m->request != request || unit_size > sizeof m->unit) return;
    n->epoch +=
        strcmp(assigned, m->assigned) != 0 || unit_size != m->unit_size || memcmp(unit, m->unit, unit_size) != 0;
    snprintf(m->newest.version, sizeof m->newest.version, "%s", version);
    snprintf(m->newest.path, sizeof m->newest.path, "%s", path);
    snprintf(m->assigned, sizeof m->assigned, "%s", assigned);
    memcpy(m->unit, unit, unit_size);
    m->unit_size = unit_size;
}

static void take_report(peerloom_node *n, reader *r) {
    uint64_t *const met[] = {&n->flushes_done, &n->flushes_withheld, &n->erasures_done};
    for (int i = 0; i < 3; i++) {
        uint64_t last = take_number(r);
        *met[i] = GREATER(*met[i], last); /* A new sidecar counts from zero. */
    }
    n->sidecar_erasing = take_number(r);
    snprintf(n->status.problem, sizeof n->status.problem, "%s", take_text(r));
    uint64_t question = take_number(r), result = take_number(r);
    size_t answer_size;
    const char *answer = take_bytes(r, &answer_size);
    if (question > n->questions_done) {
        clear(&n->recalled);
        put(&n->recalled, answer, answer_size);
        n->questions_done = question;
        n->answer_result = (int64_t)result;
        snprintf(n->answer, sizeof n->answer, "%s", answer);
    }
    for (size_t count = take_count(r); count && !r->failed; count--) take_model(n, r);
    take_values(n, r);
}

/* Skips whatever is printed while the sidecar starts. If no mark follows, the end of that says what went wrong. */
static bool find_mark(const os_process *process) {
    char said[400] = "";
    for (size_t size = 0; !ends_with(said, PIPE_MARK); said[size] = 0) {
        if (size == sizeof said - 1) memmove(said, said + 1, size--);
        if (!os_receive(process, said + size, 1)) {
            fail(PEERLOOM_SYSTEM_ERROR, "the sidecar stopped before it answered: %s", said);
            return false;
        }
        size += said[size] != 0;
    }
    return true;
}

/* Takes messages until the sidecar's end. The thread's last error then says what that was. */
static peerloom_result hear_out(peerloom_node *n, const os_process *process) {
    uint8_t head[8];
    peerloom_result result = find_mark(process) ? PEERLOOM_OK : PEERLOOM_SYSTEM_ERROR;
    while (!result) {
        bool headed = receive_all(process, head, 8) && load64(head) < MESSAGE_BYTES_MAX;
        size_t size = headed ? (size_t)load64(head) : 0;
        uint8_t *message = size ? (uint8_t *)malloc(size) : NULL;
        if (!message || !receive_all(process, message, size)) {
            free(message);
            return fail(PEERLOOM_SYSTEM_ERROR, "the sidecar has stopped; see sidecar.log in the home");
        }
        reader r = {message, message + size, false};
        uint64_t kind = take_number(&r);
        os_lock(&n->mutex);
        if (kind == REFUSAL) {
            result = fail(PEERLOOM_BAD_USE, "%s", take_text(&r));
        } else if (kind == GREETING && !n->greeting) {
            take_greeting(n, &r);
            n->greeting = r.failed ? NULL : message;
            if (n->greeting) message = NULL;
        } else if (kind == REPORT) {
            take_report(n, &r);
        }
        if (r.failed) result = fail(PEERLOOM_SYSTEM_ERROR, "a message of the sidecar's cannot be read");
        os_wake(&n->signals[CHANGED]);
        os_unlock(&n->mutex);
        free(message);
    }
    return result;
}

/* Runs one sidecar to its end. It lets go of the mutex meanwhile. */
static peerloom_result run_sidecar(peerloom_node *n) {
    os_process process;
    os_unlock(&n->mutex);
    if (!os_spawn(&process, n->sidecar)) {
        fail(PEERLOOM_BAD_USE, "cannot start the sidecar %s: %s", n->sidecar, os_error());
        os_lock(&n->mutex);
        return PEERLOOM_BAD_USE;
    }
    peerloom_result result = PEERLOOM_OK;
    os_lock(&n->mutex);
    n->process = process;
    nudge(n);
    if (!n->stopped) {
        os_unlock(&n->mutex);
        result = hear_out(n, &process);
        os_lock(&n->mutex);
    }
    os_kill(&process);
    n->process.pid = 0;
    while (n->speaking) await_change(n, UINT64_MAX);
    os_unlock(&n->mutex);
    os_reap(&process);
    os_lock(&n->mutex);
    return result;
}

static THREAD_FUNCTION(supervise) {
    peerloom_node *n = (peerloom_node *)argument;
    os_lock(&n->mutex);
    for (uint64_t delay_ms = 200; !n->closing; delay_ms = LESSER(2 * delay_ms, 30000)) {
        uint64_t started_ms = os_now_ms();
        peerloom_result result = run_sidecar(n);
        if (!n->greeting) { /* For peerloom_open. */
            n->answer_result = result;
            memcpy(n->answer, last_error, sizeof n->answer);
            break;
        }
        snprintf(n->status.problem, sizeof n->status.problem, "%.500s", last_error);
        if (os_now_ms() - started_ms > 10000) delay_ms = 200;
        for (uint64_t due_ms = os_now_ms() + delay_ms; !n->closing && await_change(n, due_ms);) continue;
        n->status.sidecar_restarts += !n->closing;
    }
    n->listening = false;
    os_wake(&n->signals[CHANGED]);
    os_unlock(&n->mutex);
    return 0;
}

/* Asks the sidecar about a player, one thread at a time. The answer's text is in `n->answer`. */
static peerloom_result ask(peerloom_node *n, const char *question, const char *player, const buffer *details,
                           uint64_t deadline_ms) {
    while (n->asking)
        if (!await_change(n, deadline_ms)) return PEERLOOM_PENDING;
    n->asking = true;
    n->question = question;
    n->question_player = player;
    n->question_details = details;
    uint64_t asked = ask_for(n, &n->questions);
    while (n->questions_done < asked && await_change(n, deadline_ms)) continue;
    n->asking = false;
    n->question = n->question_player = NULL;
    n->question_details = NULL;
    os_wake(&n->signals[CHANGED]);
    if (n->questions_done < asked) return PEERLOOM_PENDING;
    peerloom_result result = (peerloom_result)n->answer_result;
    return result < 0 ? fail(result, "%s", n->answer) : result;
}

/* ======== Forks: a child has none of the threads, and must not keep its parent's home locked ======== */

#ifdef _WIN32
#define set_open(node, open) ((void)0)
#else
static pthread_mutex_t open_nodes_mutex = PTHREAD_MUTEX_INITIALIZER;
static peerloom_node *open_nodes;

static void before_fork(void) { os_lock(&open_nodes_mutex); }
static void after_fork(void) { os_unlock(&open_nodes_mutex); }

static void after_fork_in_child(void) {
    for (; open_nodes; open_nodes = open_nodes->next) {
        open_nodes->forked = true;
        if (open_nodes->lock != NO_FILE) os_close(open_nodes->lock);
    }
    after_fork();
}

static void watch_forks(void) { pthread_atfork(before_fork, after_fork, after_fork_in_child); }

static void set_open(peerloom_node *n, bool open) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    peerloom_node **place = &open_nodes;
    pthread_once(&once, watch_forks);
    os_lock(&open_nodes_mutex);
    while (*place && *place != n) place = &(*place)->next;
    *place = open ? n : n->next;
    os_unlock(&open_nodes_mutex);
}
#endif

/* ======== The public functions ======== */

/* Takes the node's mutex, unless the result is an error. */
static peerloom_result enter(peerloom_node *n) {
    if (!n) return fail(PEERLOOM_BAD_USE, "the node is NULL");
    if (n->forked)
        return fail(PEERLOOM_BAD_USE, "this node belongs to the parent process; open one with a home of its own");
    os_lock(&n->mutex);
    return PEERLOOM_OK;
}

static peerloom_result leave(peerloom_node *n, peerloom_result result) {
    os_unlock(&n->mutex);
    return result;
}

/* As `enter`, and NULL after an error, which is always PEERLOOM_BAD_USE. */
static episode_state *enter_episode(peerloom_node *n, peerloom_episode id) {
    size_t place = (size_t)(id % EPISODES_MAX);
    if (enter(n)) return NULL;
    if (id && place < n->episode_places && n->episodes[place].id == id) return &n->episodes[place];
    leave(n, fail(PEERLOOM_BAD_USE, "the episode has ended; start a new one"));
    return NULL;
}

static followed_model *enter_model(peerloom_node *n, const char *name) {
    if (enter(n)) return NULL;
    followed_model *m = find_model(n, name);
    if (!m) leave(n, fail(PEERLOOM_BAD_USE, "call peerloom_follow for the model '%.80s' first", name ? name : ""));
    return m;
}

/* Packs rows into `n->rows`, with room for a record's head before them and their `given` bytes after. */
static peerloom_result pack(peerloom_node *n, const layout *l, const peerloom_value *values, size_t count,
                            size_t samples, uint8_t **rows) {
    bool too_many = samples > 1 && samples > SIZE_MAX / 8 / GREATER(1, l->size);
    *rows = too_many ? NULL : extend(start_record(&n->rows), samples * l->size + l->count);
    if (!*rows) return out_of_memory();
    return pack_values(l, values, count, samples, *rows, *rows + samples * l->size, &n->status.undeclared);
}

const char *peerloom_error(void) { return last_error; }

peerloom_result peerloom_open(const peerloom_options *options, peerloom_node **node) {
    char path[PATH_BYTES];
    if (node) *node = NULL;
    if (!node || !options || !options->network || !options->sidecar)
        return fail(PEERLOOM_BAD_USE,
                    "peerloom_open needs options with a network and a sidecar, and a place for the node");
    if (options->consent != 0 && options->consent != 1) return fail(PEERLOOM_BAD_USE, "consent must be 0 or 1");
    if (check_text("build", options->build, 128)) return PEERLOOM_BAD_USE;
    peerloom_node *n = (peerloom_node *)calloc(1, sizeof *n);
    if (!n) return out_of_memory();
    os_init(&n->mutex, n->signals, SIGNALS);
    n->options = *options;
    n->status.consent = options->consent;
    n->lock = n->retired = n->current.file = n->spare.file = NO_FILE;
    n->blocked = PEERLOOM_READ_ONLY;
    n->owed_end = &n->owed;
    n->epoch = 1;
    set_open(n, true);
    os_lock(&n->mutex);
    if (keep_text(&n->network, options->network) && keep_text(&n->home, options->home) &&
        keep_text(&n->sidecar, os_program(path, options->sidecar)) &&
        keep_text(&n->build, options->build ? options->build : "") && os_start_thread(&n->threads[0], speak, n)) {
        n->listening = os_start_thread(&n->threads[1], supervise, n);
        n->thread_count = 1 + n->listening;
    }
    uint64_t deadline_ms = os_now_ms() + START_TIMEOUT_MS;
    while (!n->greeting && n->listening && await_change(n, deadline_ms)) continue;
    if (!n->greeting) {
        peerloom_result result = n->answer_result ? fail((peerloom_result)n->answer_result, "%s", n->answer)
                                 : n->listening   ? fail(PEERLOOM_SYSTEM_ERROR, "the sidecar does not answer")
                                                  : out_of_memory();
        os_unlock(&n->mutex);
        peerloom_close(n, 0);
        return result;
    }
    claim_home(n);
    for (int tries = 0; n->blocked == PEERLOOM_HOME_IN_USE && tries < 20; tries++) {
        await_change(n, os_now_ms() + 50); /* A game that was killed takes a moment to let go. */
        claim_home(n);
    }
    if (n->status.consent && n->blocked == NO_REASON) prepare_spare(n);
    n->greeted = true;
    nudge(n);
    *node = n;
    return leave(n, PEERLOOM_OK);
}

void peerloom_close(peerloom_node *n, uint32_t timeout_ms) {
    if (!n || enter(n)) return;
    uint64_t deadline_ms = os_now_ms() + timeout_ms;
    n->closing = true;
    for (size_t i = 0; i < n->episode_places; i++) {
        episode_state *e = &n->episodes[i];
        if (!e->id) continue;
        cut(n, e, PEERLOOM_ABANDONED, NULL, e->outcome);
        free_episode(n, e);
    }
    catch_up(n);
    os_wake(&n->signals[CHANGED]);
    if ((n->status.consent && n->written != n->flushed) || n->erasures_done < n->erasures) {
        n->leave_within_ms = timeout_ms;
        nudge(n);
        while (n->listening && await_change(n, deadline_ms)) continue;
    }
    n->stopped = true;
    if (n->process.pid) os_kill(&n->process); /* It loses nothing by that. */
    nudge(n);
    os_unlock(&n->mutex);
    for (int i = 0; i < n->thread_count; i++) os_join(n->threads[i]);

    set_open(n, false);
    discard(n, &n->spare);
    if (n->retired != NO_FILE) os_close(n->retired);
    if (n->current.file != NO_FILE) {
        os_truncate(n->current.file, n->offset);
        os_close(n->current.file);
    }
    if (n->folder_is_unsynced) os_sync_folder(n->spool_folder);
    if (n->lock != NO_FILE) {
        os_release_lock(n->lock);
        os_close(n->lock);
    }
    while (n->owed) drop_first_owed(n);
    for (size_t i = 0; i < n->stream_count; i++) {
        free(n->streams[i].row.fields);
        free(n->streams[i].outcome.fields);
    }
    for (size_t i = 0; i < n->model_count; i++) {
        free(n->models[i].inputs);
        free(n->models[i].outputs);
    }
    void *const owned[] = {n->network, n->sidecar,  n->home,   n->build,     n->ticket,      n->greeting,
                           n->streams, n->episodes, n->models, n->rows.data, n->record.data,
                           n->recalled.data, n->context.data};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) free(owned[i]);
    free(n->values);
    os_destroy(&n->mutex, n->signals, SIGNALS);
    free(n);
}

peerloom_result peerloom_set_consent(peerloom_node *n, int32_t given) {
    if (given != 0 && given != 1) return fail(PEERLOOM_BAD_USE, "consent must be 0 or 1");
    if (enter(n)) return PEERLOOM_BAD_USE;
    if (given == n->status.consent && (n->consent_is_stored || n->blocked != NO_REASON)) return leave(n, PEERLOOM_OK);
    n->status.consent = given;
    nudge(n);
    bool stored = n->blocked != NO_REASON || store_consent(n) || given; /* The speaker tries again. */
    peerloom_result result =
        stored ? PEERLOOM_OK
               : fail(PEERLOOM_SYSTEM_ERROR, "the withdrawal of consent cannot be stored: %s", os_error());
    for (size_t i = 0; !given && i < n->episode_places; i++) cut(n, &n->episodes[i], PEERLOOM_TRUNCATED, NULL, NULL);
    return leave(n, result);
}

peerloom_result peerloom_set_ticket(peerloom_node *n, const char *ticket) {
    if (check_text("a ticket", ticket, 65536) || enter(n)) return PEERLOOM_BAD_USE;
    ask_for(n, &n->wakes);
    return leave(n, keep_text(&n->ticket, ticket) ? PEERLOOM_OK : out_of_memory());
}

peerloom_result peerloom_begin(peerloom_node *n, const char *stream, const char *player, int32_t bot,
                               peerloom_episode *episode) {
    if (episode) *episode = 0;
    if (!episode || !stream)
        return fail(PEERLOOM_BAD_USE, "peerloom_begin needs a stream, and a place for the episode");
    if (check_text("a player's name", player, PLAYER_LENGTH_MAX) || enter(n)) return PEERLOOM_BAD_USE;
    const stream_layout *s = n->streams;
    while (s->name && strcmp(s->name, stream) != 0) s++;
    if (!s->name) return leave(n, fail(PEERLOOM_BAD_USE, "there is no stream '%.80s' in %s", stream, n->network));
    if (s->row.size > n->spool_bytes / 8)
        return leave(
            n, fail(PEERLOOM_BAD_USE, "spool_bytes must be at least %zu for the stream '%s'", 8 * s->row.size, stream));
    episode_state *e = new_episode(n);
    if (!e) return leave(n, out_of_memory());
    e->stream = s;
    e->bot = bot != 0;
    e->outcome = (uint8_t *)calloc(1, s->outcome.size + s->outcome.count + 1);
    e->previous = s->drops_repeats ? (uint8_t *)malloc(s->row.size) : NULL;
    if (!e->outcome || (s->drops_repeats && !e->previous) || !keep_text(&e->player, player)) {
        free_episode(n, e);
        return leave(n, out_of_memory());
    }
    *episode = e->id;
    return leave(n, PEERLOOM_OK);
}

peerloom_result peerloom_record(peerloom_node *n, peerloom_episode episode, const peerloom_value *values,
                                size_t count) {
    return peerloom_record_batch(n, episode, values, count, 1);
}

peerloom_result peerloom_record_batch(peerloom_node *n, peerloom_episode episode, const peerloom_value *values,
                                      size_t count, size_t samples) {
    uint8_t *rows;
    episode_state *e = enter_episode(n, episode);
    if (!e) return PEERLOOM_BAD_USE;
    const layout *l = &e->stream->row;
    peerloom_result result = pack(n, l, values, count, samples, &rows);
    if (!result) result = pack_defaults(l, rows + samples * l->size, samples, rows);
    size_t step = GREATER(1, CHUNK_BYTES / l->size);
    for (size_t row = 0; result >= 0 && row < samples; row += step)
        if (!write_rows(n, e, rows + row * l->size, LESSER(step, samples - row))) result = PEERLOOM_DROPPED;
    return leave(n, result);
}

peerloom_result peerloom_outcome(peerloom_node *n, peerloom_episode episode, const peerloom_value *values,
                                 size_t count) {
    uint8_t *packed;
    episode_state *e = enter_episode(n, episode);
    if (!e) return PEERLOOM_BAD_USE;
    const layout *l = &e->stream->outcome;
    peerloom_result result = pack(n, l, values, count, 1, &packed);
    for (size_t i = 0; !result && i < l->count; i++) {
        if (!packed[l->size + i]) continue;
        memcpy(e->outcome + l->fields[i].offset, packed + l->fields[i].offset, l->fields[i].size);
        e->outcome[l->size + i] = 1;
    }
    return leave(n, result);
}

peerloom_result peerloom_set_bot(peerloom_node *n, peerloom_episode episode, int32_t bot) {
    episode_state *e = enter_episode(n, episode);
    if (!e) return PEERLOOM_BAD_USE;
    if (e->bot != (bot != 0)) e->epoch = 0;
    e->bot = bot != 0;
    return leave(n, PEERLOOM_OK);
}

peerloom_result peerloom_end(peerloom_node *n, peerloom_episode episode, int32_t ending, const peerloom_value *last,
                             size_t count) {
    uint8_t *packed;
    if (ending < PEERLOOM_TERMINATED || ending > PEERLOOM_ABANDONED)
        return fail(PEERLOOM_BAD_USE, "%d is no peerloom_ending", (int)ending);
    episode_state *e = enter_episode(n, episode);
    if (!e) return PEERLOOM_BAD_USE;
    peerloom_result result = pack(n, &e->stream->row, last, count, 1, &packed);
    if (result) return leave(n, result);
    make_ready(n, e); /* An episode with no samples is stored too. */
    cut(n, e, ending, packed, e->outcome);
    free_episode(n, e);
    return leave(n, PEERLOOM_OK);
}

peerloom_result peerloom_flush(peerloom_node *n, uint32_t timeout_ms) {
    if (enter(n)) return PEERLOOM_BAD_USE;
    uint64_t deadline_ms = os_now_ms() + timeout_ms;
    while (n->blocked == NO_REASON) {
        bool ended = catch_up(n);
        uint64_t written = n->written, asked = ask_for(n, &n->flushes);
        while (GREATER(n->flushes_done, n->flushes_withheld) < asked)
            if (!await_change(n, deadline_ms)) return leave(n, PEERLOOM_PENDING);
        if (n->flushes_done < asked) break;
        n->flushed = written;
        survey(n); /* The flush has made room. */
        if (ended) return leave(n, PEERLOOM_OK);
        if (!catch_up(n)) break;
    }
    return leave(n, PEERLOOM_DROPPED);
}

peerloom_result peerloom_forget(peerloom_node *n, const char *player, uint32_t timeout_ms) {
    if (check_text("a player's name", player, PLAYER_LENGTH_MAX) || enter(n)) return PEERLOOM_BAD_USE;
    uint64_t deadline_ms = os_now_ms() + timeout_ms;
    if (n->read_only) return leave(n, fail(PEERLOOM_SYSTEM_ERROR, "nothing can be erased: the home is read-only"));
    forget_unwritten(n, player);
    peerloom_result result = store_erasure(n, player);
    if (result) return leave(n, result);
    uint64_t asked = ask_for(n, &n->erasures);
    while (n->erasures_done < asked)
        if (!await_change(n, deadline_ms)) return leave(n, PEERLOOM_PENDING);
    return leave(n, ask(n, "forgotten", player, NULL, deadline_ms));
}

peerloom_result peerloom_erasure_code(peerloom_node *n, const char *player, char code[PEERLOOM_CODE_BYTES],
                                      uint32_t timeout_ms) {
    if (!code) return fail(PEERLOOM_BAD_USE, "code is NULL");
    code[0] = 0;
    if (check_text("a player's name", player, PLAYER_LENGTH_MAX) || enter(n)) return PEERLOOM_BAD_USE;
    peerloom_result result = ask(n, "code", player, NULL, os_now_ms() + timeout_ms);
    if (!result) snprintf(code, PEERLOOM_CODE_BYTES, "%.*s", PEERLOOM_CODE_BYTES - 1, n->answer);
    return leave(n, result);
}

/* Asks the sidecar, which keeps the device's memory, and frees `details`. */
static peerloom_result ask_memory(peerloom_node *n, const char *question, const char *player, buffer *details,
                                  uint32_t timeout_ms) {
    uint64_t deadline_ms = os_now_ms() + timeout_ms;
    peerloom_result result = details->failed ? out_of_memory() : ask(n, question, player, details, deadline_ms);
    free(details->data);
    return result;
}

/* Takes the node's mutex, unless the result is an error. */
static peerloom_result enter_memory(peerloom_node *n, const char *model, const char *player) {
    if (!model) return fail(PEERLOOM_BAD_USE, "the model's name is NULL");
    if (check_text("a model's name", model, 64) || check_text("a player's name", player, PLAYER_LENGTH_MAX))
        return PEERLOOM_BAD_USE;
    return enter(n);
}

peerloom_result peerloom_remember(peerloom_node *n, const char *model, const char *player, const peerloom_value *values,
                                  size_t count, size_t samples, uint32_t timeout_ms) {
    size_t first = samples - LESSER(samples, PEERLOOM_MEMORY_SAMPLES), numbers = 0;
    if (count && !values) return fail(PEERLOOM_BAD_USE, "values is NULL");
    for (const peerloom_value *v = values; v && v < values + count; v++) {
        if (!v->name || check_text("a value's name", v->name, 64))
            return fail(PEERLOOM_BAD_USE, "a value has no usable name");
        if (v->type < PEERLOOM_BOOL || v->type >= PEERLOOM_TEXT || !v->count || (samples && !v->data))
            return fail(PEERLOOM_BAD_VALUE, "only numbers can be remembered, and '%s' has none", v->name);
        if ((numbers += LESSER(v->count, 1025)) > 1024)
            return fail(PEERLOOM_BAD_VALUE, "a remembered sample may hold 1,024 numbers");
    }
    if (enter_memory(n, model, player)) return PEERLOOM_BAD_USE;
    buffer details = {0};
    put_head(&details, MP_ARRAY, 2);
    put_text(&details, model);
    put_head(&details, MP_ARRAY, count);
    for (const peerloom_value *v = values; v && v < values + count; v++) {
        size_t size = v->count * type_bytes[v->type];
        put_head(&details, MP_ARRAY, 4);
        put_key(&details, v->name, MP_UINT, (uint64_t)v->type);
        put_head(&details, MP_UINT, v->count);
        put_head(&details, MP_BIN, (samples - first) * size);
        for (size_t row = first; row < samples; row++)
            put(&details, (const uint8_t *)v->data + row * (v->stride ? v->stride : size), size);
    }
    return leave(n, ask_memory(n, "remember", player, &details, timeout_ms));
}

peerloom_result peerloom_recall(peerloom_node *n, const char *model, const char *player, const char *name,
                                double *numbers, size_t capacity, size_t *count, uint32_t timeout_ms) {
    if (!name || !count || (capacity && !numbers)) return fail(PEERLOOM_BAD_USE, "name, numbers or count is NULL");
    *count = 0;
    if (check_text("a value's name", name, 64) || enter_memory(n, model, player)) return PEERLOOM_BAD_USE;
    buffer details = {0};
    put_head(&details, MP_ARRAY, 2);
    put_key_text(&details, model, name);
    peerloom_result result = ask_memory(n, "recall", player, &details, timeout_ms);
    if (result || n->recalled.failed) return leave(n, result ? result : out_of_memory());
    *count = n->recalled.size / sizeof *numbers;
    if (*count > capacity) return leave(n, fail(PEERLOOM_BAD_USE, "'%s' needs room for %zu numbers", name, *count));
    if (*count) memcpy(numbers, n->recalled.data, n->recalled.size);
    return leave(n, PEERLOOM_OK);
}

/* Models are kept in the order of their names, as in any other client's context. */
static followed_model *add_model(peerloom_node *n, const char *name) {
    followed_model *m = (followed_model *)realloc(n->models, (n->model_count + 1) * sizeof *m);
    if (!m) return NULL;
    n->models = m;
    for (m += n->model_count++; m > n->models && strcmp(m[-1].name, name) > 0; m--) *m = m[-1];
    memset(m, 0, sizeof *m);
    snprintf(m->name, sizeof m->name, "%s", name);
    n->epoch++;
    return m;
}

peerloom_result peerloom_follow(peerloom_node *n, const char *name, const char *inputs, const char *outputs) {
    if (!name || !inputs || !outputs) return fail(PEERLOOM_BAD_USE, "peerloom_follow needs a name, inputs and outputs");
    if (!name[0] || strlen(name) > 64 || characters(name) != strlen(name))
        return fail(PEERLOOM_BAD_USE, "a model's name is 1 to 64 letters, digits, '_' or '-'");
    if (check_text("inputs", inputs, 65536) || check_text("outputs", outputs, 65536) || enter(n))
        return PEERLOOM_BAD_USE;
    followed_model *m = find_model(n, name);
    if (m && m->request && strcmp(m->inputs, inputs) == 0 && strcmp(m->outputs, outputs) == 0)
        return leave(n, PEERLOOM_OK);
    if (!m && n->model_count == MODELS_MAX)
        return leave(n, fail(PEERLOOM_BAD_USE, "a game follows %d models at most", MODELS_MAX));
    if (!m) m = add_model(n, name);
    if (!m || !keep_text(&m->inputs, inputs) || !keep_text(&m->outputs, outputs)) return leave(n, out_of_memory());
    ask_for(n, &m->request);
    m->newest.version[0] = m->newest.path[0] = 0;
    return leave(n, PEERLOOM_OK);
}

peerloom_result peerloom_newest(peerloom_node *n, const char *name, peerloom_model *model) {
    if (!model) return fail(PEERLOOM_BAD_USE, "model is NULL");
    model->version[0] = model->path[0] = 0;
    const followed_model *m = enter_model(n, name);
    if (!m) return PEERLOOM_BAD_USE;
    memcpy(model->version, m->newest.version, sizeof model->version);
    memcpy(model->path, m->newest.path, strlen(m->newest.path) + 1);
    return leave(n, model->version[0] ? PEERLOOM_OK : PEERLOOM_NOT_FOUND);
}

peerloom_result peerloom_wait(peerloom_node *n, const char *name, const char *version, uint32_t timeout_ms) {
    uint64_t deadline_ms = os_now_ms() + timeout_ms;
    if (!enter_model(n, name)) return PEERLOOM_BAD_USE;
    while (strcmp(find_model(n, name)->newest.version, version ? version : "") == 0)
        if (!await_change(n, deadline_ms)) return leave(n, PEERLOOM_PENDING);
    return leave(n, PEERLOOM_OK);
}

peerloom_result peerloom_use(peerloom_node *n, const char *name, const char *version) {
    if (!version) version = "";
    if (version[0] && (strspn(version, "0123456789abcdef") != HASH_DIGITS || version[HASH_DIGITS]))
        return fail(PEERLOOM_BAD_USE, "a version is 64 hexadecimal digits, as peerloom_newest gives it");
    followed_model *m = enter_model(n, name);
    if (!m) return PEERLOOM_BAD_USE;
    n->epoch += strcmp(m->in_use, version) != 0; /* The speaker tells the sidecar within a second. */
    snprintf(m->in_use, sizeof m->in_use, "%s", version);
    return leave(n, PEERLOOM_OK);
}

static peerloom_result read_value(peerloom_node *n, const char *name, uint64_t kind, void *into) {
    if (!name || !into) return fail(PEERLOOM_BAD_USE, "a value needs a name, and a place that holds its default");
    if (enter(n)) return PEERLOOM_BAD_USE;
    assigned_value *v = find_value(n, name);
    if (!v || (v->kind != kind && v->kind != VALUE_DEFAULT)) return leave(n, PEERLOOM_NOT_FOUND);
    n->epoch += v->unit_size && !v->counted;
    v->counted = v->unit_size != 0;
    if (v->kind == VALUE_NUMBER) memcpy(into, &v->number, sizeof(double));
    if (v->kind == VALUE_TEXT) memcpy(into, v->text, strlen(v->text) + 1);
    return leave(n, v->kind == kind ? PEERLOOM_OK : PEERLOOM_NOT_FOUND);
}

peerloom_result peerloom_get_number(peerloom_node *n, const char *name, double *value) {
    return read_value(n, name, VALUE_NUMBER, value);
}

peerloom_result peerloom_get_text(peerloom_node *n, const char *name, char text[PEERLOOM_VALUE_BYTES]) {
    return read_value(n, name, VALUE_TEXT, text);
}

peerloom_result peerloom_get_status(peerloom_node *n, peerloom_status *status) {
    if (!status) return fail(PEERLOOM_BAD_USE, "status is NULL");
    memset(status, 0, sizeof *status);
    if (enter(n)) return PEERLOOM_BAD_USE;
    *status = n->status;
    status->sidecar_pid = n->process.pid;
    status->flushing = GREATER(n->flushes_done, n->flushes_withheld) < n->flushes;
    status->erasing = n->sidecar_erasing || n->erasures_done < n->erasures;
    return leave(n, PEERLOOM_OK);
}
