/* Checks that an open /dev/infiniband/rdma_cm behaves as a kernel's file does. The argument names the check. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <rdma/rdma_user_cm.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define DEVICE "/dev/infiniband/rdma_cm"
#define CHECK(condition) \
	((condition) ? (void)0 : (printf("line %d: %s (%s)\n", __LINE__, #condition, strerror(errno)), exit(1)))

int __open_2(const char *path, int flags);

static long command(int fd, __u32 number, const void *body, __u16 in, __u16 out)
{
	char bytes[128];
	struct rdma_ucm_cmd_hdr header = { number, in, out };
	memcpy(bytes, &header, sizeof header);
	memcpy(bytes + sizeof header, body, in);
	return write(fd, bytes, sizeof header + in);
}

/* Whether a command written to the descriptor is answered through its pointer. */
static int serves(int fd)
{
	struct rdma_ucm_create_id_resp id = { -1 };
	struct rdma_ucm_create_id create = { .response = (uintptr_t)&id, .ps = RDMA_PS_TCP };
	return command(fd, RDMA_USER_CM_CMD_CREATE_ID, &create, sizeof create, sizeof id) > 0 && id.id != -1u;
}

static int is_device(int fd)
{
	struct stat plain, at;
	struct statx extended;
	return !fstat(fd, &plain) && S_ISCHR(plain.st_mode) && plain.st_rdev == makedev(1, 3) &&
	       !fstatat(fd, "", &at, AT_EMPTY_PATH) && S_ISCHR(at.st_mode) &&
	       !statx(fd, "", AT_EMPTY_PATH, STATX_TYPE, &extended) && S_ISCHR(extended.stx_mode) && serves(fd);
}

static long get_event(int fd)
{
	struct rdma_ucm_event_resp event;
	struct rdma_ucm_get_event get = { (uintptr_t)&event };
	return command(fd, RDMA_USER_CM_CMD_GET_EVENT, &get, sizeof get, sizeof event);
}

static void spellings(void)
{
	CHECK(is_device(open(DEVICE, O_RDWR)) && is_device(open64("//dev/./infiniband/../infiniband/rdma_cm", O_RDWR)));
	CHECK(is_device(__open_2(DEVICE, O_RDWR)) && is_device(fileno(fopen(DEVICE, "r+"))));
	CHECK(is_device(openat(open("/dev/infiniband", O_RDONLY), "rdma_cm", O_RDWR)));
	CHECK(!chdir("/dev") && is_device(open("infiniband/rdma_cm", O_RDWR)));
	CHECK(open("/dev/infiniband/uverbs7", O_RDWR) < 0 && errno == ENOENT);
	int plain = open(DEVICE, O_RDWR), flagged = open(DEVICE, O_RDWR | O_CLOEXEC | O_NONBLOCK);
	CHECK(fcntl(plain, F_GETFD) == 0 && !(fcntl(plain, F_GETFL) & O_NONBLOCK));
	CHECK(fcntl(flagged, F_GETFD) == FD_CLOEXEC && get_event(flagged) < 0 && errno == EAGAIN);
	char byte;
	CHECK(write(plain, "x", 1) < 0 && errno == EINVAL && read(plain, &byte, 1) < 0 && errno == EINVAL);
}

static void copies(void)
{
	int fd = open(DEVICE, O_RDWR), sink = open("/dev/null", O_WRONLY), status;
	/* The library has seen these numbers as ordinary files. */
	for (int number = 20; number < 24; number++)
		CHECK(dup2(sink, number) == number && write(number, "x", 1) == 1 && !close(number));
	CHECK(serves(dup(fd)) && serves(dup2(fd, 20)) && serves(dup3(fd, 21, 0)) && serves(fcntl(fd, F_DUPFD, 22)));
	if (vfork() == 0) {
		dup2(sink, 20);
		_exit(write(20, "x", 1) != 1);
	}
	CHECK(wait(&status) > 0 && status == 0 && !close(fd) && serves(20));
	if (fork() == 0) {
		CHECK(!serves(20) && errno == EACCES);
		execl("/proc/self/exe", "device_files", "inherited", NULL);
	}
	CHECK(wait(&status) > 0 && status == 0);
}

static void inherited(void)
{
	struct stat status;
	CHECK(!serves(20) && errno == EACCES && !fstat(21, &status) && S_ISCHR(status.st_mode));
}

static void stale(void)
{
	int fd = open(DEVICE, O_RDWR), pair[2];
	struct stat status;
	char bytes[64];
	CHECK(serves(fd) && !syscall(SYS_close, fd));
	CHECK(!syscall(SYS_socketpair, AF_UNIX, SOCK_SEQPACKET, 0, pair) && pair[0] == fd);
	CHECK(!serves(fd) && read(pair[1], bytes, sizeof bytes) == 32);
	CHECK(!fstat(fd, &status) && S_ISSOCK(status.st_mode));
}

static int waiter;

static void wait_until_asleep(void)
{
	for (char path[64], call[16] = "";; usleep(1000)) {
		snprintf(path, sizeof path, "/proc/self/task/%d/syscall", __atomic_load_n(&waiter, __ATOMIC_SEQ_CST));
		FILE *file = fopen(path, "r");
		int number = file && fgets(call, sizeof call, file) && call[0] != 'r' ? atoi(call) : -1;
		if (file)
			fclose(file);
		if (number == SYS_recvfrom || number == SYS_read || number == SYS_write || number == SYS_accept ||
		    number == SYS_connect || number == SYS_openat)
			return;
	}
}

static void note_cleanup(void *flag)
{
	*(int *)flag = 1;
}

static int cleaned_up;

static void *block(void *which)
{
	static char bytes[1 << 20];
	struct sockaddr_un address = { AF_UNIX };
	struct sockaddr_in any = { AF_INET, htons(7000) };
	socklen_t size = sizeof address;
	int ends[2], device = open(DEVICE, O_RDWR), local = socket(AF_UNIX, SOCK_STREAM, 0);
	int tcp = socket(AF_INET, SOCK_STREAM, 0);
	long result = 0;
	CHECK(!pipe(ends) && !bind(local, (void *)&address, 2) && !listen(local, 0));
	CHECK(!getsockname(local, (void *)&address, &size) && !connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&address, size));
	pthread_cleanup_push(note_cleanup, &cleaned_up);
	__atomic_store_n(&waiter, syscall(SYS_gettid), __ATOMIC_SEQ_CST);
	switch ((long)which) {
	case 0:
		result = get_event(device) < 0 ? errno : 0;
		break;
	case 1:
		result = read(ends[0], bytes, 16);
		break;
	case 2:
		while (write(ends[1], bytes, sizeof bytes))
			;
		break;
	case 3:
		CHECK(!bind(tcp, (void *)&any, sizeof any) && !listen(tcp, 1));
		result = accept(tcp, (void *)&address, &size);
		break;
	case 4:
		result = connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&address, size);
		break;
	default:
		/* Cancellation is pending while the library talks to the supervisor. */
		for (pthread_cancel(pthread_self());;)
			serves(open(DEVICE, O_RDWR));
	}
	pthread_cleanup_pop(0);
	return (void *)result;
}

static pthread_t start(long which)
{
	pthread_t thread;
	waiter = cleaned_up = 0;
	CHECK(!pthread_create(&thread, NULL, block, (void *)which));
	if (which < 5)
		wait_until_asleep();
	return thread;
}

static void cancellation(void)
{
	for (long which = 0; which <= 5; which++) {
		void *result;
		pthread_t thread = start(which);
		if (which < 5)
			pthread_cancel(thread);
		CHECK(!pthread_join(thread, &result) && result == PTHREAD_CANCELED && cleaned_up);
	}
}

static volatile sig_atomic_t signals;

static void count(int signal)
{
	signals += signal > 0;
}

static void interruption(void)
{
	for (int flags = 0; flags != -1; flags = flags ? -1 : SA_RESTART) {
		void *result;
		sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = count, .sa_flags = flags }, NULL);
		pthread_t thread = start(0);
		for (signals = 0, pthread_kill(thread, SIGUSR1); !signals;)
			usleep(1000);
		if (flags) {
			wait_until_asleep();
			pthread_cancel(thread);
		}
		CHECK(!pthread_join(thread, &result) && result == (flags ? PTHREAD_CANCELED : (void *)EINTR));
	}
}

static int early_result;
static void *volatile unmapped = (void *)8;

static void before_constructors(void)
{
	struct stat status;
	int fd = open("/dev/null", O_WRONLY);
	early_result = write(fd, "x", 1) == 1 && !fstat(fd, &status) && !close(fd);
}

__attribute__((section(".preinit_array"), used)) static void (*const early)(void) = before_constructors;

static void invisibility(void)
{
	struct stat status;
	CHECK(early_result && is_device(open(DEVICE, O_RDWR)));
	/* The first use of a hook leaves the loader's last error alone, and no use changes errno. */
	CHECK(!dlopen("/none.so", RTLD_NOW));
	errno = EDOM;
	CHECK(!lstat("/sys/class/infiniband/fake0", &status) && !access("/sys/kernel", F_OK) && errno == EDOM);
	CHECK(write(dup(open("/dev/null", O_WRONLY)), "x", 1) == 1 && serves(open(DEVICE, O_RDWR)) && errno == EDOM);
	CHECK(dlerror());
	CHECK(write(open("file", O_WRONLY | O_CREAT, 0600), unmapped, 1) < 0 && errno == EFAULT);
	CHECK(!stat("file", &status) && (status.st_mode & 0777) == 0600);
}

static void ibacm(void)
{
	struct sockaddr_un address = { AF_UNIX, "run/ibacm.sock" };
	int server = socket(AF_UNIX, SOCK_STREAM, 0);
	CHECK(!mkdir("run", 0700) && !mknod("run/ibacm.port", 0600, 0));
	CHECK(!bind(server, (void *)&address, sizeof address) && !listen(server, 1));
	CHECK(!fopen("run/ibacm.port", "r") && errno == ENOENT);
	CHECK(connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&address, sizeof address) < 0 && errno == ENOENT);
}

int main(int argc, char **argv)
{
#define RUN(check) \
	if (argc == 2 && !strcmp(argv[1], #check)) \
		return check(), 0
	RUN(spellings);
	RUN(copies);
	RUN(inherited);
	RUN(stale);
	RUN(cancellation);
	RUN(interruption);
	RUN(invisibility);
	RUN(ibacm);
	return 2;
}
