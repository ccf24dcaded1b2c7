// The product of a block of a quantized weight's rows with any number of tokens.
//
// A tile is kPanel rows by up to four tokens. Its lanes are rows, and each word of a token is
// broadcast to them. A group's products are summed before its scales are applied:
// scale * dot(codes, x) + bias * sum(x).
#pragma once

#include "linear/activations.h"
#include "linear/columns.h"
#include "stop.h"

namespace mk {

// A block is read as a few long streams. It is cut into equal stretches, and a tile takes four rows
// from each. The rest is read as it lies.
inline TileRows rows_of_tile(const Block& block, int64_t tile) {
  const int64_t whole = block.count / kPanel;
  const bool would_collide = whole > 4 && 4 * whole * block.weight->codes.row_step % 16384 == 0;
  const int64_t streamed = would_collide ? whole - 1 : whole;  // in the first cache
  if (tile < streamed) return {block.first + 4 * tile, 4 * streamed};
  return {block.first + tile * kPanel, 4};
}

template <typename Math>
class CodedTiles {
 public:
  static void multiply(const Block& block, const Block& next, const Token* const* tokens,
                       int64_t token_count, Matrix outputs) {
    const QuantizedWeight& weight = *block.weight;
    const int64_t tiles = ceil_div(block.count, kPanel);
    Columns columns;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      stop_if_asked();
      const TileRows rows = rows_of_tile(block, tile);
      const bool goes_on = tile + 1 == tiles && next.count > 0;
      const Lookahead lookahead =
          goes_on ? Lookahead::to(*next.weight, rows_of_tile(next, 0))
                  : Lookahead::to(weight, rows_of_tile(block, std::min(tile + 1, tiles - 1)));
      for (int64_t done = 0; done < weight.K; done += kDepth) {
        const int64_t depth = std::min(kDepth, weight.K - done);
        columns.read(weight, rows, done, depth);
        const Piece piece{columns, done, depth, __builtin_ctzll(weight.group), rows.apart};
        add_piece(piece, lookahead.from(done / kRun), tokens, token_count,
                  outputs.from(0, rows.first - block.first));
      }
    }
  }

 private:
  static constexpr int kVectors = Unpacking<Math>::kVectors;
  static constexpr int64_t kDepth = kPieceDepth / 4 * Math::kInWord;  // to fit the first cache
  static constexpr int64_t kMostTokensOnPackedCodes = 8;

  struct Piece {
    const Columns& columns;
    int64_t first, depth;  // in columns
    int group_shift;
    int64_t apart;  // as in `TileRows`
  };

  // Prefetches the next tile's codes, an equal share of each stream during each run of this tile.
  struct Lookahead {
    static constexpr int64_t kShare = 4 * kRunWords * 4;
    const char* codes;
    int64_t stream_step;

    // The scales and biases are few, and are prefetched at once.
    static Lookahead to(const QuantizedWeight& weight, TileRows rows) {
      for (const Table* table : {&weight.scales, &weight.biases}) {
        const int64_t bytes = 4 * std::min(table->row_step, weight.K / 8);
        for (int64_t byte = 0; byte < bytes; byte += 64) {
          MK_UNROLL
          for (int s = 0; s < TileRows::kStreams; ++s) {
            __builtin_prefetch(table->row(rows.at(4 * s)) + byte + 63);
          }
        }
      }
      return {weight.codes.row(rows.first), rows.apart * weight.codes.row_step};
    }

    Lookahead from(int64_t run) const { return {codes + run * kShare, stream_step}; }

    MK_INLINE void prefetch(int64_t run) const {
      MK_UNROLL
      for (int64_t byte = 0; byte < kShare; byte += 64) {
        MK_UNROLL
        for (int s = 0; s < TileRows::kStreams; ++s) {
          __builtin_prefetch(codes + s * stream_step + run * kShare + byte + 63);
        }
      }
    }
  };

  // The two sources of a tile's codes. Each gives vector j of a run, for the rows of vector v.
  struct Packed {
    const Words* codes;
    Lookahead lookahead;

    MK_INLINE void start(int64_t run) const { lookahead.prefetch(run); }
    MK_INLINE Words at(int64_t run, int j, int v) const {
      return Unpacking<Math>::vector(codes + run * kRunWords * kVecs + v, kVecs, j);
    }
  };
  struct Unpacked {
    const Words* vectors;

    MK_INLINE void start(int64_t) const {}
    MK_INLINE Words at(int64_t run, int j, int v) const {
      return vectors[(run * kVectors + j) * kVecs + v];
    }
  };

  // A few tokens unpack the codes as they go. With more, the first four do, since that leaves time
  // to prefetch. The others share one unpacked copy.
  static void add_piece(const Piece& piece, Lookahead lookahead, const Token* const* tokens,
                        int64_t count, Matrix outputs) {
    const Packed packed{piece.columns.codes[0], lookahead};
    const int64_t on_packed = count <= kMostTokensOnPackedCodes ? count : 4 + count % 4;
    in_runs_of_tokens(on_packed, [&](auto M, int64_t t) {
      add_tile<M>(piece, packed, tokens + t, outputs.from(t, 0));
    });
    if (on_packed == count) return;
    Words vectors[kDepth / Math::kInWord][kVecs];
    unpack(packed, piece.depth, vectors[0]);
    for (int64_t t = on_packed; t < count; t += 4) {
      add_tile<4>(piece, Unpacked{vectors[0]}, tokens + t, outputs.from(t, 0));
    }
  }

  [[gnu::noinline]] static void unpack(const Packed from, int64_t depth, Words* __restrict to) {
    for (int64_t run = 0; run < depth / kRun; ++run) {
      _Pragma("GCC unroll 32")
      for (int j = 0; j < kVectors; ++j) {
        MK_UNROLL
        for (int v = 0; v < kVecs; ++v) to[(run * kVectors + j) * kVecs + v] = from.at(run, j, v);
      }
    }
    // Matrix instructions take eight codes from each of two rows.
    for (int64_t j = 0; Math::kHasMatrices && j < depth / Math::kInWord; j += 2) {
      MK_UNROLL
      for (int v = 0; v < kVecs; ++v) interleave<1>(to[j * kVecs + v], to[(j + 1) * kVecs + v]);
    }
  }

  // The first piece of a row sets `outputs`, and the others add to them.
  template <int M, typename Source>
  [[gnu::noinline]] static void add_tile(const Piece piece, const Source source,
                                         const Token* const* tokens, Matrix outputs) {
    const auto outputs_of = [&](int m, int v) { return outputs[m] + v * kLanes / 4 * piece.apart; };
    const uint32_t* x[M];
    const Token::Group* groups[M];
    Vec totals[M][kVecs];
    MK_UNROLL
    for (int m = 0; m < M; ++m) {
      x[m] = &tokens[m]->words[piece.first / Math::kInWord];
      groups[m] = &tokens[m]->groups[piece.first >> piece.group_shift];
      MK_UNROLL
      for (int v = 0; v < kVecs; ++v) {
        totals[m][v] =
            piece.first == 0 ? Vec{} : Vec(load_quads(outputs_of(m, v), 4 * piece.apart));
      }
    }
    const int64_t runs = (int64_t{1} << piece.group_shift) / kRun;
    for (int64_t g = 0, run = 0; g < piece.depth >> piece.group_shift; ++g) {
      typename Math::Sum sums[M][kVecs] = {};
      if constexpr (Math::kHasMatrices && std::is_same_v<Source, Unpacked>) {
        sum_matrices(source.vectors, g * runs * kVectors, runs * kVectors, x, sums);
      } else {
        const int64_t end = run + runs;
        do add_run(source, run, x, sums);
        while (++run != end);
      }
      MK_UNROLL
      for (int m = 0; m < M; ++m) {
        MK_UNROLL
        for (int v = 0; v < kVecs; ++v) {
          const Vec scale = piece.columns.scales[g][v];
          Vec bias = piece.columns.biases[g][v];
          if constexpr (Math::kHasSignedCodes) bias += 128 * scale;
          const Vec dots = __builtin_convertvector(sums[m][v], Vec);
          totals[m][v] += dots * (scale * groups[m][g].scale);
          totals[m][v] += bias * groups[m][g].sum;
        }
      }
    }
    MK_UNROLL
    for (int m = 0; m < M; ++m) {
      add_outliers(piece, tokens[m]->outliers.data(), totals[m]);
      MK_UNROLL
      for (int v = 0; v < kVecs; ++v) store_quads(outputs_of(m, v), 4 * piece.apart, totals[m][v]);
    }
  }

  template <int M, typename Source>
  MK_INLINE static void add_run(const Source& source, int64_t run, const uint32_t* const (&x)[M],
                                typename Math::Sum (&sums)[M][kVecs]) {
    constexpr int kChain = std::min(Math::kChain, kVectors);
    source.start(run);
    MK_UNROLL
    for (int first = 0; first < kVectors; first += kChain) {
      typename Math::Sum chains[M * kVecs];
      MK_UNROLL
      for (int i = 0; i < M * kVecs; ++i) chains[i] = Math::begin(sums[i / kVecs][i % kVecs]);
      _Pragma("GCC unroll 32")
      for (int j = first; j < first + kChain; ++j) {
        Words codes[kVecs];
        MK_UNROLL
        for (int v = 0; v < kVecs; ++v) codes[v] = Words(in_register(Vec(source.at(run, j, v))));
        MK_UNROLL
        for (int m = 0; m < M; ++m) {
          const Words word = Words{} + x[m][run * kVectors + j];
          MK_UNROLL
          for (int v = 0; v < kVecs; ++v) {
            chains[m * kVecs + v] = Math::add(chains[m * kVecs + v], codes[v], word);
          }
        }
      }
      MK_UNROLL
      for (int i = 0; i < M * kVecs; ++i) {
        sums[i / kVecs][i % kVecs] = Math::end(sums[i / kVecs][i % kVecs], chains[i]);
      }
    }
  }

  // Until the last step, sums[m] has two rows of tokens m and m + 1, and sums[m + 1] the other two.
  template <int M>
  MK_INLINE static void sum_matrices(const Words* vectors, int64_t first, int64_t count,
                                     const uint32_t* const (&x)[M],
                                     typename Math::Sum (&sums)[M][kVecs]) {
    for (int64_t j = first; j < first + count; j += 2) {
      MK_UNROLL
      for (int i = 0; i < M * kVecs; ++i) {
        const int m = i / kVecs, v = i % kVecs, pair = m / 2 * 2;
        const Words codes = vectors[(j + m % 2) * kVecs + v];
        sums[m][v] = Math::add_matrices(sums[m][v], codes, x[pair] + j, x[pair + 1] + j);
      }
    }
    MK_UNROLL
    for (int i = 0; i < M / 2 * kVecs; ++i) {
      interleave<2>(sums[i / kVecs * 2][i % kVecs], sums[i / kVecs * 2 + 1][i % kVecs]);
    }
  }

  MK_INLINE static void add_outliers(const Piece& piece, const Token::Outlier* outlier,
                                     Vec (&totals)[kVecs]) {
    while (outlier->column < piece.first) ++outlier;
    for (; outlier->column < piece.first + piece.depth; ++outlier) {
      const uint32_t column = outlier->column - piece.first;
      MK_UNROLL
      for (int v = 0; v < kVecs; ++v) {
        totals[v] +=
            piece.columns.dequantized(column, column >> piece.group_shift, v) * outlier->value;
      }
    }
  }
};

}  // namespace mk
