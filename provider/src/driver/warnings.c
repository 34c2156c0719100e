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

/* What a warning is about, and for a device, where among the arguments it is named. */
enum subject { DRIVERS, DEVICE_FIRST, DEVICE_AFTER_ABI };

#define PREFIX "libibverbs: "

/* Every start-up message about drivers, their configuration or one device, from libibverbs 1.1.8 to rdma-core 65. */
static const struct {
	const char *format;
	enum subject subject;
} WARNINGS[] = {
	{ "Warning: couldn't load driver '%s': %s\n", DRIVERS },
	{ "Warning: couldn't load driver '%s'.\n", DRIVERS },
	{ "Warning: couldn't allocate driver for %s\n", DRIVERS },
	{ "Warning: couldn't allocate driver name '%s'.\n", DRIVERS },
	{ "Warning: couldn't open config directory '%s'.\n", DRIVERS },
	{ "Warning: couldn't read config file %s.\n", DRIVERS },
	{ "Warning: couldn't read config file %s/%s.\n", DRIVERS },
	{ "Warning: couldn't stat config file '%s'.\n", DRIVERS },
	{ "Warning: ignoring bad config directive '%s' in file '%s'.\n", DRIVERS },
	{ "Warning: no userspace device-specific driver found for %s\n", DEVICE_FIRST },
	{ "Warning: Driver %s does not support the kernel ABI of %u (supports %u to %u) for device %s\n",
	  DEVICE_AFTER_ABI },
	{ "Fatal: couldn't allocate device for %s\n", DEVICE_FIRST },
	/* Until rdma-core 24. */
	{ "Warning: couldn't stat '%s'.\n", DEVICE_FIRST },
	{ "Warning: no ibdev class attr for '%s'.\n", DEVICE_FIRST },
	{ "Warning: no node_type attr under %s.\n", DEVICE_FIRST },
};

static bool is_hidden(enum subject subject, va_list arguments)
{
	if (subject == DRIVERS)
		return fakeverbs_hides_stale_drivers();

	va_list copy;
	va_copy(copy, arguments);
	if (subject == DEVICE_AFTER_ABI) {
		(void)va_arg(copy, const char *);
		for (int version = 0; version < 3; version++)
			(void)va_arg(copy, unsigned);
	}
	const char *device = va_arg(copy, const char *);
	va_end(copy);
	return device && fakeverbs_hides_device(device);
}

static bool is_noise(FILE *stream, const char *format, va_list arguments)
{
	if (stream != stderr || !format || strncmp(format, PREFIX, strlen(PREFIX)) != 0)
		return false;
	for (size_t i = 0; i < sizeof WARNINGS / sizeof *WARNINGS; i++)
		if (strcmp(format + strlen(PREFIX), WARNINGS[i].format) == 0)
			return is_hidden(WARNINGS[i].subject, arguments);
	return false;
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
