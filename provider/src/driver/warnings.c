/* The bodies of the interposed fprintf functions, in C because Rust can't define a variadic function. */

#undef _FORTIFY_SOURCE
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#pragma GCC visibility push(hidden)
bool fakeverbs_hides_stale_drivers(void);
bool fakeverbs_hides_device(const char *name_or_path);
int fakeverbs_fprintf(FILE *stream, const char *format, ...);
int fakeverbs_fprintf_chk(FILE *stream, int flag, const char *format, ...);
#pragma GCC visibility pop

int __vfprintf_chk(FILE *stream, int flag, const char *format, va_list arguments);

/* Both formats have been the same since libibverbs 1.1.8. */
static const char STALE_DRIVER[] = "libibverbs: Warning: couldn't load driver '%s': %s\n";
static const char NO_DRIVER[] = "libibverbs: Warning: no userspace device-specific driver found for %s\n";

static bool is_noise(FILE *stream, const char *format, va_list arguments)
{
	if (stream != stderr || !format || format[0] != 'l')
		return false;
	if (strcmp(format, STALE_DRIVER) == 0)
		return fakeverbs_hides_stale_drivers();
	if (strcmp(format, NO_DRIVER) != 0)
		return false;

	va_list copy;
	va_copy(copy, arguments);
	const char *device = va_arg(copy, const char *);
	va_end(copy);
	return device && fakeverbs_hides_device(device);
}

int fakeverbs_fprintf(FILE *stream, const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	int written = is_noise(stream, format, arguments) ? 0 : vfprintf(stream, format, arguments);
	va_end(arguments);
	return written;
}

int fakeverbs_fprintf_chk(FILE *stream, int flag, const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	int written = is_noise(stream, format, arguments) ? 0 : __vfprintf_chk(stream, flag, format, arguments);
	va_end(arguments);
	return written;
}
