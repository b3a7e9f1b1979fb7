// Ping-pong, allreduce, alltoall and one-sided operations, with every result checked.
//
//   mpi-check [--no-accumulate]
#include <mpi.h>
#include <stdio.h>
#include <string.h>

enum { kRanks = 4, kMaxCount = 1 << 18 };

static int rank, out[kRanks * kMaxCount], in[kRanks * kMaxCount], shared[kMaxCount + 1];

static void Expect(int ok, const char* what) {
  if (ok) return;
  printf("rank %d: %s is wrong\n", rank, what);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static int Value(int of_rank, int index) { return of_rank * 1000003 + index; }

// Ranks 0 and 1 are on one host, so each one's partner is on the other.
static void PingPong(int count) {
  const int partner = rank ^ 2;
  for (int turn = 0; turn < 2; ++turn) {
    if ((rank < 2) == turn) {
      MPI_Send(out, count, MPI_INT, partner, 0, MPI_COMM_WORLD);
    } else {
      MPI_Recv(in, count, MPI_INT, partner, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
  }
  for (int i = 0; i < count; ++i) Expect(in[i] == Value(partner, i), "ping-pong");
}

static void Collectives(int count) {
  MPI_Allreduce(out, in, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  for (int i = 0; i < count; ++i) Expect(in[i] == Value(0 + 1 + 2 + 3, kRanks * i), "allreduce");
  MPI_Alltoall(out, count, MPI_INT, in, count, MPI_INT, MPI_COMM_WORLD);
  for (int i = 0; i < kRanks * count; ++i) {
    Expect(in[i] == Value(i / count, rank * count + i % count), "alltoall");
  }
}

// The window is the program's own memory, or the ranks of one host would share it without RDMA.
static void OneSided(int count, int accumulates) {
  const int next = (rank + 1) % kRanks, previous = (rank + kRanks - 1) % kRanks, one = 1;
  MPI_Win window;
  MPI_Win_create(shared, (count + 1) * sizeof(int), sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD,
                 &window);
  shared[count] = 0;
  MPI_Win_fence(0, window);
  MPI_Put(out, count, MPI_INT, next, 0, count, MPI_INT, window);
  if (accumulates) MPI_Accumulate(&one, 1, MPI_INT, 0, count, 1, MPI_INT, MPI_SUM, window);
  MPI_Win_fence(0, window);
  MPI_Get(in, count, MPI_INT, next, 0, count, MPI_INT, window);
  MPI_Win_fence(0, window);
  for (int i = 0; i < count; ++i) {
    Expect(shared[i] == Value(previous, i), "put");
    Expect(in[i] == Value(rank, i), "get");
  }
  Expect(shared[count] == (accumulates && rank == 0 ? kRanks : 0), "accumulate");
  MPI_Win_free(&window);
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const int accumulates = argc < 2 || strcmp(argv[1], "--no-accumulate") != 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (int i = 0; i < kRanks * kMaxCount; ++i) out[i] = Value(rank, i);
  for (int count = 1; count <= kMaxCount; count *= 8) {
    PingPong(count);
    Collectives(count);
    OneSided(count, accumulates);
  }
  printf("rank %d is content\n", rank);
  return MPI_Finalize();
}
