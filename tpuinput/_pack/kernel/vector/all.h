// The loops that touch every id, written once for vectors of any width. A path includes this file
// inside a namespace of its own, with its instructions turned on, after it has defined:
//
//   kLanes, Lanes              The vector: 4, 8 or 16 of uint32_t.
//   EqualBits, GreaterBits     A bit for each lane, from a comparison. The latter is signed.
//   CountBits                  How many of those are set.
//   PlacesOf(bits)             The numbers of the chosen lanes, and then anything.
//   Compressed(lanes, bits)    The values of the chosen lanes, and then anything.
//   Narrowed(a, b)             The lanes of both, which must be under 2^15, as 16 bits each.
//   Stream(to, lanes)          Stores 8 lanes, or 4 if that is all, past the cache if it can.

// clang-format off
#include "lanes.h"
#include "keys.h"
#include "rows.h"
#include "scatter.h"
#include "items.h"
#include "network.h"
#include "weigh.h"
#include "runs.h"
#include "merge.h"
#include "sort.h"
#include "write.h"
// clang-format on

constexpr Loops kLoops = {MakeKeys<uint32_t>, MakeKeys<uint64_t>, NumberRows, PairRows, PairUp,
                          KeepKeys,           SortAndMerge,       FindRuns,   Write,    FillGap};
