/*
 * slow_flush.c
 *		Simulates slow storage: an LD_PRELOAD library that delays each fdatasync.
 *
 * SLOW_FLUSH_FILE names a file that holds the delay in microseconds, as one native 32-bit integer.
 * It is mapped, so the delay can be changed while the server runs.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const volatile uint32_t *delay_microseconds;

__attribute__((constructor)) static void
map_delay(void)
{
	const char *path = getenv("SLOW_FLUSH_FILE");
	int fd = path ? open(path, O_RDONLY) : -1;
	void *mapping = mmap(NULL, sizeof(uint32_t), PROT_READ, MAP_SHARED, fd, 0);

	if (mapping == MAP_FAILED)
	{
		perror("could not map SLOW_FLUSH_FILE");
		_exit(1);
	}
	close(fd);
	delay_microseconds = mapping;
}

int
fdatasync(int fd)
{
	long delay = *delay_microseconds;
	struct timespec rest = {.tv_sec = delay / 1000000, .tv_nsec = delay % 1000000 * 1000};

	while (delay > 0 && nanosleep(&rest, &rest) != 0 && errno == EINTR)
		continue;
	return (int) syscall(SYS_fdatasync, fd);
}
