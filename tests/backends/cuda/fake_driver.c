/* As much of NVIDIA's driver as graphweld calls, with the prototypes of the real header. Python runs the kernels. */

#include <cuda.h>
#include <stdint.h>
#include <stdlib.h>

#undef cuGraphAddKernelNode /* the header renames these to their second versions */
#undef cuGraphExecKernelNodeSetParams

#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE

int version = 13000, graph_launches, updates;
int (*load)(const void *cubin); /* returns the kernel's number, or -1 for want of memory */
int (*parameters)(int kernel);
void (*run)(int kernel, unsigned programs, unsigned threads, unsigned shared, int64_t *values, CUstream stream);

static __thread int contexts;

struct CUmod_st { int kernel; };
struct CUfunc_st { int kernel, most_shared; };
struct CUgraphNode_st { CUDA_KERNEL_NODE_PARAMS_v1 params; int64_t values[256]; CUgraphNode next; };
struct CUgraph_st { CUgraphNode first, last; };
struct CUgraphExec_st { CUgraph graph; };

CUresult cuInit(unsigned flags) { return flags; }
CUresult cuDriverGetVersion(int *result) { *result = version; return 0; }
CUresult cuGetErrorString(CUresult error, const char **text) { *text = error == 2 ? "out of memory" : "invalid"; return 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = 40 + ordinal; return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { *context = (CUcontext)&version; return device != 40; }
CUresult cuCtxPushCurrent(CUcontext context) { contexts++; return context != (CUcontext)&version; }
CUresult cuCtxPopCurrent(CUcontext *context) { return --contexts < 0; }
CUresult cuGraphCreate(CUgraph *graph, unsigned flags) { *graph = calloc(1, sizeof **graph); return flags; }
CUresult cuGraphDestroy(CUgraph graph) { return 0; }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return 0; }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    REQUIRE(contexts);
    *module = malloc(sizeof **module);
    return ((*module)->kernel = load(image)) < 0 ? CUDA_ERROR_OUT_OF_MEMORY : 0;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = malloc(sizeof **function);
    **function = (struct CUfunc_st){module->kernel, 48 << 10};
    return 0;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    function->most_shared = value;
    return 0;
}

static CUresult describe(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS_v1 *params) {
    REQUIRE(contexts && params->gridDimX && !params->extra && params->sharedMemBytes <= params->func->most_shared);
    REQUIRE(params->gridDimY * params->gridDimZ * params->blockDimY * params->blockDimZ == 1);
    node->params = *params;
    for (int at = parameters(params->func->kernel); at--;) node->values[at] = *(int64_t *)params->kernelParams[at];
    return 0;
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS_v1 *params) {
    REQUIRE(graph->last ? count == 1 && dependencies[0] == graph->last : !count);
    *node = calloc(1, sizeof **node);
    *(graph->last ? &graph->last->next : &graph->first) = *node;
    return describe(graph->last = *node, params);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    *executable = malloc(sizeof **executable);
    (*executable)->graph = graph;
    return flags;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS_v1 *params) {
    updates++;
    return describe(node, params);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    REQUIRE(contexts);
    graph_launches++;
    for (CUgraphNode node = executable->graph->first; node; node = node->next) {
        CUDA_KERNEL_NODE_PARAMS_v1 *params = &node->params;
        run(params->func->kernel, params->gridDimX, params->blockDimX, params->sharedMemBytes, node->values, stream);
    }
    return 0;
}
