// Reading keys and values from their pages. `ops/kv_quantize/formats.py` describes the codes.
//
// A lane reads a run of consecutive channels of one row, which share a scale and a bias.
#include "../basics.h"

namespace mk {

// The head that a threadgroup reads, and the shape of the arrays that hold it.
struct Head {
  int b;
  int h;
  int pages;  // 0 without a table, where row b is page b
  int page_size;
  bool heads_first;
};

struct Place {
  uint page;
  uint slot;
};

// Where a position of the head's batch row lies.
template <typename Table, typename Strides>
MK_INLINE Place place_of(uint position, Head head, Table table, Strides strides) {
  if (head.pages == 0) return Place{0, position};
  const uint index = position / uint(head.page_size);
  return Place{uint(table[head.b * strides[0] + index * strides[1]]),
               position - index * head.page_size};
}

// The rows of one head in one array.
template <typename Pointer>
struct Rows {
  Pointer first;
  long page_step;
  long slot_step;
  long column_step;
};

template <typename Data, typename Scales, typename Biases>
struct Store {
  Rows<Data> data;
  Rows<Scales> scales;
  Rows<Biases> biases;
  bool is_compact;  // a row's words are adjacent, and every offset fits an int
};

template <typename Pointer, typename Strides>
MK_INLINE Rows<Pointer> rows_of(Pointer array, Strides strides, Head head) {
  const long start = head.h * strides[head.heads_first ? 1 : 2];
  return {array + start + (head.pages > 0 ? 0 : head.b * strides[0]),
          head.pages > 0 ? strides[0] : 0, strides[head.heads_first ? 2 : 1], strides[3]};
}

template <typename Pointer>
MK_INLINE bool is_compact(Rows<Pointer> rows, Head head) {
  const long reach = rows.page_step * head.pages + rows.slot_step * head.page_size;
  return rows.column_step == 1 && (rows.page_step | rows.slot_step) >= 0 && reach < 0x7fff0000;
}

template <typename Data, typename Scales, typename Biases>
MK_INLINE Store<Data, Scales, Biases> store_of(Rows<Data> data, Rows<Scales> scales,
                                               Rows<Biases> biases, Head head) {
  return {data, scales, biases,
          is_compact(data, head) && is_compact(scales, head) && is_compact(biases, head)};
}

template <typename Pointer>
MK_INLINE Pointer compact_address(Rows<Pointer> rows, Place at, uint column) {
  return rows.first + (at.page * uint(rows.page_step) + at.slot * uint(rows.slot_step) + column);
}

template <typename Pointer>
MK_INLINE Pointer any_address(Rows<Pointer> rows, Place at, uint column) {
  return rows.first +
         (at.page * rows.page_step + at.slot * rows.slot_step + column * rows.column_step);
}

// `Length` channels of a row of `Width`, as the bits that they are stored in. `Stored` is a float
// type, with Bits = 0, or else uint.
template <typename Stored, int Width, int Length, int Bits, bool Fp8, int Group>
struct StoredRun {
  uint words[Length * (Bits == 0 ? 8 * sizeof(Stored) : Bits) / 32];
  float scale;
  float bias;
};

// The word that holds a column. Two columns of 16 bits share one.
inline uint word_of(uint x, uint) { return x; }
inline uint word_of(float x, float) { return as_type<uint>(x); }

template <typename Narrow>
inline uint word_of(Narrow low, Narrow high) {
  return as_type<uint>(ushort2(as_type<ushort>(low), as_type<ushort>(high)));
}

// Reads the run that starts at channel `first`. Past the end of the row it reads the end again.
template <typename Stored, int Width, int Length, int Bits, bool Fp8, int Group, typename AnyStore>
MK_INLINE void read_run(thread StoredRun<Stored, Width, Length, Bits, Fp8, Group>& run,
                        AnyStore store, Place at, int first) {
  constexpr int kInColumn = Bits == 0 ? 1 : 32 / Bits;  // channels
  constexpr int kInWord = 4 / sizeof(Stored);           // columns
  constexpr int kWords = Length / kInColumn / kInWord;
  if (store.is_compact) {
    constexpr bool kIsWhole = Width % Length == 0;
    const int start = metal::min(first, kIsWhole ? Width - Length : Width - 1);
    const int last = kIsWhole ? Length - 1 : Width - 1 - start;
    const auto row = compact_address(store.data, at, start / kInColumn);
    MK_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const Stored low = row[metal::min(i * kInWord, last)];
      const Stored high = row[metal::min((i + 1) * kInWord - 1, last)];
      run.words[i] = word_of(low, high);
    }
    run.scale = static_cast<float>(*compact_address(store.scales, at, start / Group));
    run.bias = static_cast<float>(*compact_address(store.biases, at, start / Group));
    return;
  }
  // Any other strides take a short loop. It shifts the words along, since an array that is indexed
  // at run time would leave the registers.
  MK_NO_UNROLL
  for (int i = 0; i < kWords; ++i) {
    MK_UNROLL
    for (int j = 1; j < kWords; ++j) run.words[j - 1] = run.words[j];
    const int channel = metal::min(first + i * kInWord * kInColumn, Width - 1);
    const int next = metal::min(channel + kInWord - 1, Width - 1);
    const Stored low = *any_address(store.data, at, channel / kInColumn);
    const Stored high = *any_address(store.data, at, next / kInColumn);
    run.words[kWords - 1] = word_of(low, high);
    run.scale = static_cast<float>(*any_address(store.scales, at, channel / Group));
    run.bias = static_cast<float>(*any_address(store.biases, at, channel / Group));
  }
}

// The number in the low bits of a word.
template <typename Stored>
inline float float_from(uint bits) {
  return as_type<float>(bits);
}

template <>
inline float float_from<half>(uint bits) {
  return static_cast<float>(as_type<half>(ushort(bits)));
}

template <>
inline float float_from<bfloat16_t>(uint bits) {
  return as_type<float>(bits << 16);
}

// With a zero put on top of its exponent, an e4m3 code is a half of 1/256 of its value.
inline float fp8_over_256(uint code) { return float_from<half>((code + (code & 128u)) << 7); }

// Channel `i` of the run that was read at `first`, or zero past the end of the row.
template <typename Stored, int Width, int Length, int Bits, bool Fp8, int Group>
MK_INLINE float channel_of(const thread StoredRun<Stored, Width, Length, Bits, Fp8, Group>& run,
                           int first, int i) {
  constexpr int kBits = Bits == 0 ? 8 * sizeof(Stored) : Bits;
  const uint bits = run.words[i * kBits / 32] >> (i * kBits % 32),
             code = bits & ((1u << Bits) - 1u);
  const float decoded = Fp8 ? fp8_over_256(code) * (256.0f * run.scale) + run.bias
                            : float(code) * run.scale + run.bias;
  const float value = Bits == 0 ? float_from<Stored>(bits) : decoded;
  return Width % 32 == 0 || first + i < Width ? value : 0.0f;
}

}  // namespace mk
