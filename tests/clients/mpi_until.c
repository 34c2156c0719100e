/* Sums vectors over all ranks. It makes the file "started", and ends 100 rounds after the file "stop" has appeared. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

enum { WORDS = 16384 };

int main(int argc, char **argv)
{
    static int own[WORDS], sum[WORDS];
    int rank, size, after = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int round = 0; after < 100; round++) {
        for (int i = 0; i < WORDS; i++) own[i] = round + i;
        own[0] = access("stop", F_OK) == 0;
        MPI_Allreduce(own, sum, WORDS, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        for (int i = 1; i < WORDS; i++)
            if (sum[i] != size * (round + i)) MPI_Abort(MPI_COMM_WORLD, 1);
        if (round == 0) fclose(fopen("started", "w"));
        after += sum[0] != 0;
    }
    if (rank == 0) printf("%d more rounds\n", after);
    return MPI_Finalize();
}
