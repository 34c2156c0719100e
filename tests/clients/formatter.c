/* Prints through fprintf what a careless interposer would garble, and reports the result and errno. */
#include <errno.h>
#include <stdio.h>

int main(int argc, char **argv)
{
	errno = ENOENT;
	int count = fprintf(stderr, "libibverbs: %d %d %d %d %d %d %s %.1f %.1Lf %m\n", argc, 2, 3, 4, 5, 6, argv[1],
			    argc * 1.5, argc * 2.5L);
	fprintf(stdout, "%d %d\n", count, errno);
	fprintf(stdout, "libibverbs: Warning: no userspace device-specific driver found for %s\n", "usnic_0");
	return 0;
}
