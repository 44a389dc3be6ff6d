// One of CUB's sorts behind a C function. LANEWISE_KEY is its key type, and exactly one of the four names below is defined.
#include <cub/cub.cuh>

struct Ascending {
  __device__ bool operator()(LANEWISE_KEY a, LANEWISE_KEY b) const { return a < b; }
};

// Without scratch it only says how much it needs, as CUB's own functions do.
extern "C" int run(void* scratch, size_t* size, const LANEWISE_KEY* keys, LANEWISE_KEY* sorted, const int* payload, int* sorted_payload,
                   const int* offsets, int count, int segments, cudaStream_t stream) {
#if defined(LANEWISE_RADIX)
  return cub::DeviceRadixSort::SortKeys(scratch, *size, keys, sorted, count, 0, 8 * sizeof(LANEWISE_KEY), stream);
#elif defined(LANEWISE_MERGE)
  return cub::DeviceMergeSort::SortKeysCopy(scratch, *size, keys, sorted, count, Ascending{}, stream);
#elif defined(LANEWISE_SEGMENTED)
  return cub::DeviceSegmentedSort::SortKeys(scratch, *size, keys, sorted, count, segments, offsets, offsets + 1, stream);
#elif defined(LANEWISE_SEGMENTED_PAIRS)
  return cub::DeviceSegmentedSort::StableSortPairs(scratch, *size, keys, sorted, payload, sorted_payload, count,
                                                   segments, offsets, offsets + 1, stream);
#endif
}
