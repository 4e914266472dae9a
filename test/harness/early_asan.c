/*
 * Starts a preloaded AddressSanitizer before any other library's constructor runs.
 *
 * Otherwise the first malloc() starts it. Debian's server links p11-kit, whose constructor
 * allocates inside bindtextdomain(); starting there corrupts gettext's lock, and the server hangs.
 * Link with -z initfirst.
 */
extern void __asan_init(void);

__attribute__((constructor)) static void
start_sanitizer(void)
{
	__asan_init();
}
