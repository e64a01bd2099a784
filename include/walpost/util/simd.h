/*
 * Tests 32 bytes of text at once. In a mask, bit N corresponds to byte N. docs/tuning.md has the
 * measured gain of each use.
 */
#pragma once

#include <stdint.h>
#include <string.h>

static constexpr size_t SIMD_BLOCK_SIZE = 32;

typedef signed char simd_vector_t __attribute__((vector_size(16)));

static inline simd_vector_t simd_load_vector(const char *cursor)
{
    simd_vector_t vector;
    memcpy(&vector, cursor, sizeof vector);
    return vector;
}

/* Returns one bit for each lane of `vector`, whose lanes are all ones or all zeros. */
static inline uint32_t simd_get_mask(simd_vector_t vector)
{
#ifdef __SSE2__
    return (uint32_t)__builtin_ia32_pmovmskb128((char __attribute__((vector_size(16))))vector);
#else
    /* Each lane keeps its own bit, and a multiplication adds up eight lanes. */
    const simd_vector_t weights = {1, 2, 4, 8, 16, 32, 64, -128, 1, 2, 4, 8, 16, 32, 64, -128};
    const uint64_t sum = UINT64_C(0x0101010101010101);
    uint64_t halves[2];
    vector &= weights;
    memcpy(halves, &vector, sizeof halves);
    return (uint32_t)(halves[0] * sum >> 56 | halves[1] * sum >> 56 << 8);
#endif
}

static inline uint32_t simd_match_byte(const char *cursor, signed char expected)
{
    return simd_get_mask(simd_load_vector(cursor) == expected) |
           simd_get_mask(simd_load_vector(cursor + 16) == expected) << 16;
}

/* Matches bytes below 0x20 and above 0x7F. */
static inline uint32_t simd_match_non_printable(const char *cursor)
{
    return simd_get_mask(simd_load_vector(cursor) < ' ') |
           simd_get_mask(simd_load_vector(cursor + 16) < ' ') << 16;
}

/* Returns the index of the lowest set bit, or SIMD_BLOCK_SIZE if `mask` is 0. */
static inline size_t simd_find_first_bit(uint32_t mask)
{
    return (size_t)__builtin_ctzll(mask | UINT64_C(1) << SIMD_BLOCK_SIZE);
}

/* Returns a mask of the bits below the lowest set bit of `mask`. */
static inline uint32_t simd_mask_before_first(uint32_t mask)
{
    return (mask - 1) & ~mask;
}

/*
 * Copies `size` bytes, at most one block, and returns their end in `destination`. It reads and
 * writes a whole block, so both buffers need SIMD_BLOCK_SIZE bytes.
 */
static inline char *simd_copy_block(char *destination, const char *source, size_t size)
{
    memcpy(destination, source, SIMD_BLOCK_SIZE);
    return destination + size;
}
