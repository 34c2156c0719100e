/* Waits for a spin lock that another thread holds for 50 ms, and fails if it gets the lock early. */
#include <pthread.h>
#include <unistd.h>

static pthread_spinlock_t lock;
static volatile int is_held = 1;

static void *wait_for_lock(void *unused) { return (void *)(long)(pthread_spin_lock(&lock) || is_held); }

int main(void) {
    pthread_t waiter;
    void *failed;
    if (pthread_spin_init(&lock, 0) || pthread_spin_lock(&lock) || pthread_create(&waiter, NULL, wait_for_lock, NULL)) return 2;
    usleep(50000);
    is_held = 0;
    return pthread_spin_unlock(&lock) || pthread_join(waiter, &failed) || failed;
}
