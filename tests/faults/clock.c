/* Preloaded into PostgreSQL, this adds the seconds in the file CLOCK_SKEW to its wall clock.
 *
 * PostgreSQL reads the clock in signal handlers, so reading it must take no lock and no memory.
 * libfaketime opens its file there, which now and then hangs or crashes a session.
 */

#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static const int64_t no_skew = 0; /* for libraries that are set up before this one */
static const volatile int64_t *skew = &no_skew;

__attribute__((constructor)) static void map_skew(void)
{
    int file = open(getenv("CLOCK_SKEW"), O_RDONLY);

    skew = mmap(NULL, sizeof *skew, PROT_READ, MAP_SHARED, file, 0);
    if (skew == MAP_FAILED)
        abort();
    close(file);
}

int gettimeofday(struct timeval *result, void *zone)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    result->tv_sec = now.tv_sec + *skew;
    result->tv_usec = now.tv_nsec / 1000;
    return 0;
}

time_t time(time_t *result)
{
    struct timeval now;

    gettimeofday(&now, NULL);
    if (result)
        *result = now.tv_sec;
    return now.tv_sec;
}
