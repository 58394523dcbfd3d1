#include "cpu/ops/label_loss/entries.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

// The first of the ascending columns[low] to columns[high − 1] that is at least `label`.
int64_t first_from(const int64_t* columns, int64_t low, int64_t high, int64_t label) {
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (columns[middle] < label) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace

void unpack(const Labels& source, Block block, Layout layout, Tile to) {
  using enum Labels::Form;
  const bool by_row = layout == Layout::by_row;
  const int64_t height = by_row ? block.rows : block.labels;
  const int64_t width = by_row ? block.labels : block.rows;
  if (source.form == absent) return;
  if (source.form == floats) {
    const Matrix part = shifted(source.floats, 0, block.first_row, block.first_label);
    return pack(by_row ? part : transposed(part), height, width, to);
  }

  const Vec background = splat(source.background);
  for (int64_t i = 0; i < height; ++i) {
    for (int64_t j = 0; j < width; j += kLanes) {
      store(to.row(i) + j, keep(lane_numbers() < static_cast<int32_t>(width - j), background));
    }
  }
  const int64_t label_step = by_row ? 1 : to.stride;
  const int64_t* chosen = source.chosen ? source.chosen + block.first_label : nullptr;
  const int64_t lowest = chosen ? chosen[0] : block.first_label;
  const int64_t highest = chosen ? chosen[block.labels - 1] : lowest + block.labels - 1;
  for (int64_t i = 0; i < block.rows; ++i) {
    const int64_t row = block.first_row + i;
    float* target = by_row ? to.row(i) : to.data + i;
    if (source.form == bytes) {
      const uint8_t* flags = source.bytes + row * source.count + block.first_label;
      if (by_row) {
        for (int64_t j = 0; j < block.labels; ++j) target[j] = flags[j];
      } else {
        for (int64_t j = 0; j < block.labels; ++j) target[j * label_step] = flags[j];
      }
      continue;
    }
    const int64_t end = source.offsets[row + 1];
    for (int64_t at = first_from(source.columns, source.offsets[row], end, lowest);
         at < end && source.columns[at] <= highest; ++at) {
      const int64_t column = source.columns[at];
      const int64_t j = chosen ? first_from(chosen, 0, block.labels, column) : column - lowest;
      if (!chosen || chosen[j] == column) target[j * label_step] = source.values[at];
    }
  }
}

}  // namespace fastmlr::FASTMLR_ISA
