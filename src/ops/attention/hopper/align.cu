#include "core/cuda/simt.h"
#include "core/divisor.h"
#include "ops/attention/hopper/align.h"
#include "ops/attention/hopper/plan.h"

namespace fusegrad::attention::hopper {
namespace {

constexpr int kThreads = 256;
// About as many: a block copies whole rows, of one tensor.
constexpr int kPiecesPerBlock = 4 * kThreads;

struct alignas(16) Piece {
  uint32_t words[4];
};

struct Copy {
  Rows from;
  Piece* to;
  Divisor pieces_per_head;
  Divisor pieces_per_row;
};

struct Arguments {
  Copy copies[4];
  Divisor count;
  int element_bytes;
  int rows_per_block;
};

// Reads no more than `bytes`.
template <class Unit>
FUSEGRAD_DEVICE Piece read_piece(const char* from, int bytes) {
  constexpr int kPerWord = 4 / sizeof(Unit);
  Piece piece{};
  FUSEGRAD_UNROLL
  for (int i = 0; i < 4 * kPerWord; ++i) {
    const uint32_t unit =
        i * int{sizeof(Unit)} < bytes ? reinterpret_cast<const Unit*>(from)[i] : 0;
    piece.words[i / kPerWord] |= unit << (i % kPerWord * 16);
  }
  return piece;
}

// The rows of a jagged batch count as one sequence.
template <class Unit>
FUSEGRAD_DEVICE void copy_rows(const Copy& copy, int element_bytes, const char* from, Piece* to,
                               int rows) {
  const int pieces = rows * static_cast<int>(copy.pieces_per_row.value);
  FUSEGRAD_NO_UNROLL
  for (int first = cuda::thread_x(); first < pieces; first += kPiecesPerBlock) {
    Piece read[kPiecesPerBlock / kThreads];
    FUSEGRAD_UNROLL
    for (int i = 0; i < kPiecesPerBlock / kThreads; ++i) {
      const uint32_t index = lesser(first + i * kThreads, pieces - 1);
      const uint32_t row = copy.pieces_per_row.into(index);
      const uint32_t within = index - row * copy.pieces_per_row.value;
      const uint32_t head = copy.pieces_per_head.into(within);
      const auto byte = static_cast<int>(16 * (within - head * copy.pieces_per_head.value));
      const int64_t start = row * copy.from.row_stride + head * copy.from.head_stride;
      read[i] = read_piece<Unit>(from + start * element_bytes + byte,
                                 copy.from.width * element_bytes - byte);
    }
    FUSEGRAD_UNROLL
    for (int i = 0; i < kPiecesPerBlock / kThreads; ++i) {
      if (first + i * kThreads < pieces) to[first + i * kThreads] = read[i];
    }
  }
}

FUSEGRAD_KERNEL_FOR(kThreads, 4)
align_kernel(FUSEGRAD_CONSTANT Arguments arguments, Divisor blocks_per_sequence, int length,
             uint32_t blocks) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  // From the end, so that the rows that the sweep reads first are still in the L2 cache.
  const uint32_t number = blocks - 1 - cuda::block_index();
  const uint32_t block = arguments.count.into(number);
  const Copy& copy = arguments.copies[number - block * arguments.count.value];
  const uint32_t sequence = blocks_per_sequence.into(block);
  const auto first =
      static_cast<int>(block - sequence * blocks_per_sequence.value) * arguments.rows_per_block;
  const int64_t start = sequence * copy.from.sequence_stride + first * copy.from.row_stride;
  const char* from = static_cast<const char*>(copy.from.data) + start * arguments.element_bytes;
  Piece* to = copy.to + (int64_t{sequence} * length + first) * copy.pieces_per_row.value;
  const int rows = lesser(arguments.rows_per_block, length - first);
  copy.from.access_bytes >= 4 ? copy_rows<uint32_t>(copy, arguments.element_bytes, from, to, rows)
                              : copy_rows<uint16_t>(copy, arguments.element_bytes, from, to, rows);
}

}  // namespace

void align_inputs(const Context& context, const Problem& problem, Staging& staging, Sweep& sweep) {
  const Sequences& all = problem.sequences;
  const int bytes = size_of(problem.dtype);
  Arguments arguments{.element_bytes = bytes, .rows_per_block = kPiecesPerBlock};
  int count = 0;
  for (Rows* rows :
       {&sweep.own.scoring, &sweep.own.values, &sweep.walked.scoring, &sweep.walked.values}) {
    if (rows->data == nullptr || suits_tma(*rows, all)) continue;
    const int per_head = ceil_div(rows->width * bytes, 16);
    const int per_row = per_head * problem.heads;
    auto* to = static_cast<Piece*>(staging.allocate(all.rows * per_row * 16));
    arguments.copies[count++] = {*rows, to, Divisor::of(per_head), Divisor::of(per_row)};
    arguments.rows_per_block =
        lesser(arguments.rows_per_block, greater(kPiecesPerBlock / per_row, 1));
    const int64_t stride = int64_t{per_row} * 16 / bytes;
    *rows = {.data = to,
             .sequence_stride = all.is_jagged() ? 0 : all.max_length * stride,
             .start_stride = all.is_jagged() ? stride : 0,
             .row_stride = stride,
             .head_stride = per_head * 16 / bytes,
             .width = rows->width,
             .access_bytes = rows->access_bytes};
  }
  if (count == 0) return;
  arguments.count = Divisor::of(count);
  const auto length = static_cast<int>(all.is_jagged() ? all.rows : all.max_length);
  const auto each = ceil_div<int64_t>(length, arguments.rows_per_block);
  const int64_t blocks = all.rows / length * each * count;
  cuda::launch(context, cuda::handle_of<&align_kernel>(), {blocks, kThreads}, arguments,
               Divisor::of(each), length, static_cast<uint32_t>(blocks));
}

}  // namespace fusegrad::attention::hopper
