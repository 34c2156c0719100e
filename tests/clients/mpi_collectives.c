/* Runs MPI collectives on messages from 4 bytes to 1 MiB (or argv[1] bytes) and checks every element. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int rank, size;

/* Element `index` of the message from one rank to another. It differs for each length, so stale data fails. */
static unsigned pattern(int from, int to, int count, int index)
{
    return 2654435761u * index + 40503u * count + 251u * from + to;
}

static void fill(unsigned *message, int from, int to, int count)
{
    for (int i = 0; i < count; i++)
        message[i] = pattern(from, to, count, i);
}

static void expect(const char *collective, int count, int index, unsigned got, unsigned wanted)
{
    if (got != wanted) {
        fprintf(stderr, "rank %d: %s of %d elements: element %d is %#x, not %#x\n", rank, collective, count, index, got,
                wanted);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void check(const char *collective, const unsigned *message, int from, int to, int count)
{
    for (int i = 0; i < count; i++)
        expect(collective, count, i, message[i], pattern(from, to, count, i));
}

static void run_collectives(unsigned *out, unsigned *in, int count, int root)
{
    fill(in, rank, 0, count);
    MPI_Bcast(in, count, MPI_UNSIGNED, root, MPI_COMM_WORLD);
    check("bcast", in, root, 0, count);

    fill(out, rank, 1, count);
    MPI_Allreduce(out, in, count, MPI_UNSIGNED, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < count; i++) {
        unsigned sum = 0;
        for (int from = 0; from < size; from++)
            sum += pattern(from, 1, count, i);
        expect("allreduce", count, i, in[i], sum);
    }

    fill(out, rank, 2, count);
    MPI_Allgather(out, count, MPI_UNSIGNED, in, count, MPI_UNSIGNED, MPI_COMM_WORLD);
    for (int from = 0; from < size; from++)
        check("allgather", in + (size_t)from * count, from, 2, count);

    for (int to = 0; to < size; to++)
        fill(out + (size_t)to * count, rank, 3 + to, count);
    MPI_Alltoall(out, count, MPI_UNSIGNED, in, count, MPI_UNSIGNED, MPI_COMM_WORLD);
    for (int from = 0; from < size; from++)
        check("alltoall", in + (size_t)from * count, from, 3 + rank, count);
}

static int count_hosts(void)
{
    char own[256] = "", (*all)[sizeof own] = calloc(size, sizeof own);
    int hosts = 0;
    gethostname(own, sizeof own - 1);
    MPI_Allgather(own, sizeof own, MPI_CHAR, all, sizeof own, MPI_CHAR, MPI_COMM_WORLD);
    for (int i = 0; i < size; i++) {
        int first = 0;
        while (strcmp(all[first], all[i]))
            first++;
        hosts += first == i;
    }
    free(all);
    return hosts;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int largest = argc > 1 ? atoi(argv[1]) : 1 << 20, root = 0;
    unsigned *out = calloc(size, largest), *in = calloc(size, largest);
    if (!out || !in)
        MPI_Abort(MPI_COMM_WORLD, 2);

    for (int bytes = 4; bytes <= largest; bytes *= 4)
        run_collectives(out, in, bytes / 4, root++ % size);
    int hosts = count_hosts();
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0)
        printf("collectives up to %d bytes are correct on %d ranks on %d hosts\n", largest, size, hosts);

    free(out);
    free(in);
    return MPI_Finalize();
}
