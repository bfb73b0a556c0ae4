// A thread takes a block of queries and a part of the database, and keeps a heap for each query.
// SIMD lanes are queries, so no distance needs a sum across lanes.
#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "common/cpu/parallel.h"
#include "quantized/kernels.h"

namespace torch_ops::quantized {
namespace {

using Match = std::pair<int64_t, int64_t>;  // distance, index
constexpr Match kNoMatch{std::numeric_limits<int64_t>::max(), 0};

uint64_t word_at(const uint8_t* code, int64_t bytes) {
  uint64_t word = 0;
  memcpy(&word, code, bytes);
  return word;
}

// heaps: [kLanes, k], for the queries from `first_query` on. Later codes never win a tie.
template <int kLanes>
void scan(const NearestCodes p, int64_t first_query, int64_t begin, int64_t end, Match* heaps) {
  const int64_t words = p.bytes / 8;
  const int64_t rest = p.bytes % 8;
  std::vector<uint64_t> queries((words + 1) * kLanes);
  std::array<int64_t, kLanes> worst{};  // 0 in the lanes without a query
  for (int64_t l = 0; l < std::min<int64_t>(kLanes, p.queries.rows - first_query); ++l) {
    const uint8_t* query = p.queries.data + (first_query + l) * p.queries.stride;
    for (int64_t w = 0; w < words + (rest > 0 ? 1 : 0); ++w)
      queries[w * kLanes + l] = word_at(query + 8 * w, w < words ? 8 : rest);
    worst[l] = kNoMatch.first;
  }
  for (int64_t j = begin; j < end; ++j) {
    const uint8_t* code = p.database.data + j * p.database.stride;
    std::array<int64_t, kLanes> distances{};
    const auto add = [&](int64_t w, uint64_t word) {
      for (int l = 0; l < kLanes; ++l)
        distances[l] += __builtin_popcountll(queries[w * kLanes + l] ^ word);
    };
    for (int64_t w = 0; w < words; ++w) add(w, word_at(code + 8 * w, 8));
    if (rest > 0) add(words, word_at(code + 8 * words, rest));
    int64_t signs = 0;
    for (int l = 0; l < kLanes; ++l) signs |= distances[l] - worst[l];
    if (signs >= 0) [[likely]]
      continue;
    for (int l = 0; l < kLanes; ++l) {
      if (distances[l] >= worst[l]) continue;
      Match* heap = heaps + l * p.k;
      std::pop_heap(heap, heap + p.k);
      heap[p.k - 1] = {distances[l], j};
      std::push_heap(heap, heap + p.k);
      worst[l] = heap[0].first;
    }
  }
}

template <int kLanes>
void search(const NearestCodes& p) {
  const int64_t blocks = ceil_div(p.queries.rows, kLanes);
  // The database is cut only as far as the threads need it.
  const int64_t parts = std::clamp<int64_t>(p.database.rows / std::max<int64_t>(4096, 4 * p.k), 1,
                                            ceil_div(int64_t{2} * thread_count(), blocks));
  const int64_t part = ceil_div(p.database.rows, parts);
  const int64_t lanes = std::min<int64_t>(kLanes, p.queries.rows);
  std::vector<Match> heaps(blocks * parts * lanes * p.k, kNoMatch);
  parallel_for_wide(blocks * parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      const int64_t first = n % parts * part;
      scan<kLanes>(p, n / parts * kLanes, first, std::min(first + part, p.database.rows),
                   &heaps[n * lanes * p.k]);
    }
  });
  parallel_ranges(p.queries.rows, ceil_div(4096, p.k), [&](int64_t begin, int64_t end) {
    std::vector<Match> matches(parts * p.k);
    for (int64_t q = begin; q < end; ++q) {
      for (int64_t i = 0; i < parts; ++i)
        std::copy_n(&heaps[((q / kLanes * parts + i) * lanes + q % kLanes) * p.k], p.k,
                    &matches[i * p.k]);
      std::partial_sort(matches.begin(), matches.begin() + p.k, matches.end());
      for (int64_t i = 0; i < p.k; ++i) {
        p.distances[q * p.k + i] = static_cast<int32_t>(matches[i].first);
        p.indices[q * p.k + i] = matches[i].second;
      }
    }
  });
}

}  // namespace

void nearest_codes(const CpuContext& /*context*/, const NearestCodes& p) {
  if (p.queries.rows < 4) return search<1>(p);
  if (p.queries.rows < 32) return search<8>(p);
  search<32>(p);
}

}  // namespace torch_ops::quantized
