// BLAKE2b (RFC 7693) with a digest of 16 bytes, and no key, salt or personalisation.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <utility>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Words are copied to and from bytes as they are");

namespace baton::blake2b {

constexpr size_t kBlockBytes = 128;
constexpr size_t kDigestBytes = 16;
using Digest = std::array<char, kDigestBytes>;

constexpr uint64_t kIV[8] = {0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b, 0xa54ff53a5f1d36f1,
                             0x510e527fade682d1, 0x9b05688c2b3e6c1f, 0x1f83d9abfb41bd6b, 0x5be0cd19137e2179};

// The order in which each round reads the block's words. The last two of the twelve rounds repeat the first two.
constexpr uint8_t kSigma[10][16] = {
    {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, {14, 10, 4, 8, 9, 15, 13, 6, 1, 12, 0, 2, 11, 7, 5, 3},
    {11, 8, 12, 0, 5, 2, 15, 13, 10, 14, 3, 6, 7, 1, 9, 4}, {7, 9, 3, 1, 13, 12, 11, 14, 2, 6, 5, 10, 4, 0, 15, 8},
    {9, 0, 5, 7, 2, 4, 10, 15, 14, 1, 11, 12, 6, 8, 3, 13}, {2, 12, 6, 10, 0, 11, 8, 3, 4, 13, 7, 5, 15, 14, 1, 9},
    {12, 5, 1, 15, 14, 13, 4, 10, 0, 7, 6, 3, 9, 2, 8, 11}, {13, 11, 7, 14, 12, 1, 3, 9, 5, 0, 15, 4, 8, 6, 2, 10},
    {6, 15, 14, 9, 11, 3, 0, 8, 12, 2, 13, 7, 1, 4, 10, 5}, {10, 2, 8, 4, 7, 6, 1, 5, 15, 11, 9, 14, 3, 12, 13, 0}};

constexpr uint64_t rotate_right(uint64_t word, int bits) { return word >> bits | word << (64 - bits); }

// One call of the function G. Steps 0 to 3 of a round mix the columns of the 4 x 4 state, and 4 to 7 its diagonals.
template <size_t kRound, size_t kStep>
[[gnu::always_inline]] inline void mix(uint64_t* state, const uint64_t* words) {
  constexpr size_t slant = kStep / 4;
  uint64_t &a = state[kStep % 4], &b = state[4 + (kStep + slant) % 4];
  uint64_t &c = state[8 + (kStep + 2 * slant) % 4], &d = state[12 + (kStep + 3 * slant) % 4];
  a += words[kSigma[kRound % 10][2 * kStep]] + b;
  d = rotate_right(d ^ a, 32);
  c += d;
  b = rotate_right(b ^ c, 24);
  a += words[kSigma[kRound % 10][2 * kStep + 1]] + b;
  d = rotate_right(d ^ a, 16);
  c += d;
  b = rotate_right(b ^ c, 63);
}

template <size_t... kSteps>
[[gnu::always_inline]] inline void mix_all(uint64_t* state, const uint64_t* words, std::index_sequence<kSteps...>) {
  (mix<kSteps / 8, kSteps % 8>(state, words), ...);
}

// `bytes` counts the message up to the end of this block, without padding.
inline void compress(uint64_t* hash, const uint64_t* words, uint64_t bytes, bool last) {
  uint64_t state[16];
  std::copy_n(hash, 8, state);
  std::copy_n(kIV, 8, state + 8);
  state[12] ^= bytes;
  if (last) state[14] = ~state[14];
  mix_all(state, words, std::make_index_sequence<12 * 8>());
  for (int i = 0; i < 8; ++i) hash[i] ^= state[i] ^ state[i + 8];
}

inline Digest digest(std::string_view message) {
  uint64_t hash[8];
  std::copy_n(kIV, 8, hash);
  hash[0] ^= 0x01010000 | kDigestBytes;  // the parameter block: a depth and a fan-out of 1
  size_t done = 0;
  do {
    uint64_t words[16] = {};
    done += message.copy(reinterpret_cast<char*>(words), kBlockBytes, done);
    compress(hash, words, done, done == message.size());
  } while (done < message.size());
  Digest result;
  std::memcpy(result.data(), hash, kDigestBytes);
  return result;
}

}  // namespace baton::blake2b
