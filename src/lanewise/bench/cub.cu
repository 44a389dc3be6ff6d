// One of CUB's sorts behind a C function. KEY is its key type, and exactly one of the four names below is defined.
#include <cub/cub.cuh>

struct Ascending {
  __device__ bool operator()(KEY a, KEY b) const { return a < b; }
};

// Without scratch it only says how much it needs, as CUB's own functions do.
extern "C" int run(void* scratch, size_t* size, const KEY* keys, KEY* sorted, const int* payload, int* sorted_payload,
                   const int* offsets, int count, int segments, cudaStream_t stream) {
#if defined(RADIX)
  return cub::DeviceRadixSort::SortKeys(scratch, *size, keys, sorted, count, 0, 8 * sizeof(KEY), stream);
#elif defined(MERGE)
  return cub::DeviceMergeSort::SortKeysCopy(scratch, *size, keys, sorted, count, Ascending{}, stream);
#elif defined(SEGMENTED)
  return cub::DeviceSegmentedSort::SortKeys(scratch, *size, keys, sorted, count, segments, offsets, offsets + 1, stream);
#elif defined(SEGMENTED_PAIRS)
  return cub::DeviceSegmentedSort::StableSortPairs(scratch, *size, keys, sorted, payload, sorted_payload, count,
                                                   segments, offsets, offsets + 1, stream);
#endif
}
