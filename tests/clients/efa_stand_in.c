/* With LIBRARY, a libefa that knows one answer. Without, a program that asks it about a device of another driver. */
#include <infiniband/efadv.h>
#include <stdio.h>

#ifdef LIBRARY
int efadv_query_device(struct ibv_context *context, struct efadv_device_attr *attr, uint32_t inlen) {
    attr->max_sq_wr = context->num_comp_vectors + inlen;
    return 0;
}
#else
int main(void) {
    static struct verbs_context whole;
    static struct ibv_device device;
    whole.context = (struct ibv_context){.device = &device, .num_comp_vectors = 1000};
    struct efadv_device_attr attr = {};
    int result = efadv_query_device(&whole.context, &attr, 24);
    printf("%d %u\n", result, attr.max_sq_wr);
}
#endif
