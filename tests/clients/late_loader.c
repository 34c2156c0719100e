/*
 * Loads libibverbs as NCCL does: late, privately and through dlvsym, which passes by any preloaded ibv_* symbol.
 * It does so twice, with a dlclose between. Usage: late_loader LIBRARY...
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdint.h>
#include <stdio.h>

#undef ibv_query_port
#undef ibv_reg_mr

static void *library;

static void *lookup(const char *name, const char *version)
{
	void *function = dlvsym(library, name, version);
	if (!function)
		errx(1, "%s", dlerror());
	return function;
}

#define CALL(name, ...) ((typeof(&name))lookup(#name, "IBVERBS_1.1"))(__VA_ARGS__)

/* The start of struct ibv_mr_init_attr, which rdma-core 59 added. */
struct region_attributes {
	size_t length;
	int access;
	uint64_t comp_mask, iova;
	void *address;
	uint64_t rest[8];
};

static void register_memory(struct ibv_pd *pd)
{
	static char memory[64];
	struct ibv_mr *(*reg_mr_ex)(struct ibv_pd *, struct region_attributes *) = dlsym(library, "ibv_reg_mr_ex");
	struct region_attributes attributes = {.length = sizeof memory, .comp_mask = 1 << 1, .address = memory};
	struct ibv_mr *mr = reg_mr_ex ? reg_mr_ex(pd, &attributes) : CALL(ibv_reg_mr, pd, memory, sizeof memory, 0);
	if (!mr || CALL(ibv_dereg_mr, mr))
		err(1, "registration");
}

static void use(struct ibv_device *device)
{
	struct ibv_context *context = CALL(ibv_open_device, device);
	if (!context)
		err(1, "ibv_open_device");
	struct ibv_port_attr port = {};
	if (context->ops._compat_query_port(context, 1, (void *)&port))
		err(1, "query_port");
	struct ibv_pd *pd = CALL(ibv_alloc_pd, context);
	if (!pd)
		err(1, "ibv_alloc_pd");
	register_memory(pd);

	struct ibv_counters_init_attr counters = {};
	struct ibv_wq_init_attr queue = {.pd = pd};
	if (ibv_create_counters(context, &counters) || errno != EOPNOTSUPP)
		err(1, "ibv_create_counters");
	if (ibv_create_wq(context, &queue) || errno != EOPNOTSUPP)
		err(1, "ibv_create_wq");

	printf("%s %s\n", device->name, port.state == IBV_PORT_ACTIVE ? "active" : "inactive");
	if (CALL(ibv_dealloc_pd, pd) || CALL(ibv_close_device, context))
		err(1, "closing");
}

int main(int argc, char **argv)
{
	for (int round = 0; round < 2; round++) {
		for (int i = 1; i < argc; i++) {
			library = dlopen(argv[i], RTLD_NOW | RTLD_LOCAL);
			if (!library)
				errx(1, "%s", dlerror());
			struct ibv_device **devices = CALL(ibv_get_device_list, NULL);
			if (!devices)
				err(1, "ibv_get_device_list");
			for (struct ibv_device **device = devices; *device; device++)
				use(*device);
			CALL(ibv_free_device_list, devices);
			dlclose(library);
		}
	}
	return 0;
}
