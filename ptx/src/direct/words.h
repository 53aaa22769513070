// Elements packed into 32-bit words, as they are loaded and stored.
#pragma once
#include "common/elements.h"

namespace rc {

RC_DEVICE constexpr int words_in(int bytes) { return (bytes + 3) / 4; }

// Loads 1, 2, 4, 8 or 16 aligned bytes if `wanted`, else gives zeros. As a predicate, never a branch, it lets the
// compiler start all of a thread's loads before the first is used. `bytes` must fold to a constant.
// It is not a non-coherent load, which the assembler may move ahead of `await_earlier_work`.
RC_DEVICE void load_global(u32* words, const void* source, int bytes, bool wanted) {
#define RC_LOAD_IF(operands, flag) "{ .reg .pred p; setp.ne.u32 p, " flag ", 0; @p ld.global." operands "; }"
  const u32 flag = wanted;
  RC_UNROLL for (int i = 0; i < 4; ++i) {
    if (i < words_in(bytes)) words[i] = 0;
  }
  if (bytes == 1) asm volatile(RC_LOAD_IF("u8 %0, [%1]", "%2") : "+r"(words[0]) : "l"(source), "r"(flag));
  if (bytes == 2) asm volatile(RC_LOAD_IF("u16 %0, [%1]", "%2") : "+r"(words[0]) : "l"(source), "r"(flag));
  if (bytes == 4) asm volatile(RC_LOAD_IF("u32 %0, [%1]", "%2") : "+r"(words[0]) : "l"(source), "r"(flag));
  if (bytes == 8) {
    asm volatile(RC_LOAD_IF("v2.u32 {%0, %1}, [%2]", "%3") : "+r"(words[0]), "+r"(words[1]) : "l"(source), "r"(flag));
  }
  if (bytes == 16) {
    asm volatile(RC_LOAD_IF("v4.u32 {%0, %1, %2, %3}, [%4]", "%5")
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(source), "r"(flag));
  }
#undef RC_LOAD_IF
}

// One element, in the low end of a word.
template <class T> RC_DEVICE u32 load_element(const T* source, bool wanted = true) {
  u32 word;
  load_global(&word, source, sizeof(T), wanted);
  return word;
}

template <int Words> RC_DEVICE void load_words(u32* words, const void* source) {
  const Pack<u32, Words> pack = *static_cast<const Pack<u32, Words>*>(source);
  RC_UNROLL for (int i = 0; i < Words; ++i) words[i] = pack.at[i];
}

// Loads 1, 2, 4, 8 or 16 aligned bytes from any memory. `bytes` must fold to a constant.
RC_DEVICE void load_bytes(u32* words, const void* source, int bytes) {
  if (bytes == 1) words[0] = *static_cast<const u8*>(source);
  if (bytes == 2) words[0] = *static_cast<const u16*>(source);
  if (bytes == 4) load_words<1>(words, source);
  if (bytes == 8) load_words<2>(words, source);
  if (bytes == 16) load_words<4>(words, source);
}

template <class T> RC_DEVICE f32 element_of(const u32* words, int index) {
  constexpr int kPerWord = 4 / sizeof(T);
  const u32 word = words[index / kPerWord];
  const int place = index % kPerWord;
  if constexpr (same<T, f32>) return bit_cast<f32>(word);
  if constexpr (same<T, bf16>) return bit_cast<f32>(place ? word & 0xffff0000 : word << 16);
  if constexpr (same<T, i8>) return f32(i8(word >> 8 * place));
  if constexpr (same<T, f16>) {
    f16 low, high;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low.bits), "=h"(high.bits) : "r"(word));
    return to_float(place ? high : low);
  }
}

// Selectors that join the same part of two words.
constexpr u32 kLowBytes = 0x0040, kLowHalves = 0x5410, kHighHalves = 0x7632;

RC_DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selector));
  return word;
}

// Saturates two integers to int8 and shifts them into the low end of `upper`.
RC_DEVICE u32 pack_bytes(u32 low, u32 high, u32 upper) {
  u32 word;
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(high), "r"(low), "r"(upper));
  return word;
}

// N results rounded and packed. A result is the bits of an int32 for an integer Out, and of an fp32 for any other.
template <class Out, int N> struct Packed {
  static constexpr int kBytes = N * sizeof(Out), kWords = words_in(kBytes);
  static_assert(kBytes <= 16, "they are stored as one");
  Pack<u32, kWords> words;

  RC_DEVICE explicit Packed(const u32* results) {
    RC_UNROLL for (int i = 0; i < kWords; ++i) {
      const auto result = [&](int place) {
        const int index = i * (4 / int(sizeof(Out))) + place;
        return index < N ? results[index] : 0;
      };
      if constexpr (sizeof(Out) == 4) words.at[i] = result(0);
      else if constexpr (sizeof(Out) == 2)
        words.at[i] = pack_pair<Out>(bit_cast<f32>(result(0)), bit_cast<f32>(result(1)));
      else words.at[i] = pack_bytes(result(0), result(1), N > 2 ? pack_bytes(result(2), result(3), 0) : 0);
    }
  }

  RC_DEVICE void store_shared(Out* target) const {
    if constexpr (kBytes == 1) *reinterpret_cast<u8*>(target) = words.at[0];
    else if constexpr (kBytes == 2) *reinterpret_cast<u16*>(target) = words.at[0];
    else *reinterpret_cast<Pack<u32, kWords>*>(target) = words;
  }

  RC_DEVICE void store_global(Out* target, bool wanted) const {
#define RC_STORE_IF(operands, ...)                                                                                   \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.global." operands "; }" ::"l"(target), "r"(u32(wanted)), \
               __VA_ARGS__)
    const u32* at = words.at;
    if constexpr (kBytes == 1) RC_STORE_IF("u8 [%0], %2", "r"(at[0]));
    if constexpr (kBytes == 2) RC_STORE_IF("u16 [%0], %2", "r"(at[0]));
    if constexpr (kBytes == 4) RC_STORE_IF("u32 [%0], %2", "r"(at[0]));
    if constexpr (kBytes == 8) RC_STORE_IF("v2.u32 [%0], {%2, %3}", "r"(at[0]), "r"(at[1]));
    if constexpr (kBytes == 16)
      RC_STORE_IF("v4.u32 [%0], {%2, %3, %4, %5}", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]));
#undef RC_STORE_IF
  }
};

}  // namespace rc
