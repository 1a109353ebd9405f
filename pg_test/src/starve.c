/*
 * Makes allocations fail. It is in LD_PRELOAD, to replace malloc and mmap, and in shared_preload_libraries.
 *
 * While a statement is planned or run, allocation number starve.at of the transaction fails, and so does
 * every later one of pg_winnow's. Each process counts for itself. The first failure is noted in the log.
 */
#include "postgres.h"

#include <link.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "access/parallel.h"
#include "access/xact.h"
#include "executor/executor.h"
#include "optimizer/planner.h"
#include "utils/guc.h"

/* pg_ctl and the shell load this too, and lack these. */
#pragma weak ExecutorEnd_hook
#pragma weak ExecutorStart_hook
#pragma weak ParallelWorkerNumber
#pragma weak planner_hook

PG_MODULE_MAGIC;

void _PG_init(void);
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *block, size_t size);

typedef struct
{
    uintptr_t start, size;
} Code;

static Code server, winnow;
static int fails_at, allocations;
static bool in_workers, counts_server, is_armed;
static planner_hook_type earlier_planner;

static bool refuses(void *caller)
{
    static const char note[] = "an allocation was refused\n";
    bool is_ours = (uintptr_t) caller - winnow.start < winnow.size;

    if (!is_armed || !(is_ours || (counts_server && (uintptr_t) caller - server.start < server.size)))
        return false;
    if (++allocations == fails_at && write(STDERR_FILENO, note, sizeof note - 1) < 0)
        abort();
    if (allocations < fails_at || (allocations > fails_at && !is_ours))
        return false;
    errno = ENOMEM;
    return true;
}

void *malloc(size_t size)
{
    return refuses(__builtin_return_address(0)) ? NULL : __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
    return refuses(__builtin_return_address(0)) ? NULL : __libc_calloc(count, size);
}

void *realloc(void *block, size_t size)
{
    return refuses(__builtin_return_address(0)) ? NULL : __libc_realloc(block, size);
}

void *mmap(void *address, size_t size, int access, int flags, int file, off_t offset)
{
    if (refuses(__builtin_return_address(0)))
        return MAP_FAILED;
    return (void *) syscall(SYS_mmap, address, size, (long) access, (long) flags, (long) file, offset);
}

static void arm(void)
{
    is_armed = fails_at > 0 && IsParallelWorker() == in_workers;
}

static PlannedStmt *plan(Query *query, const char *text, int options, ParamListInfo params)
{
    arm();
    return earlier_planner(query, text, options, params);
}

static void start(QueryDesc *query, int flags)
{
    arm();
    standard_ExecutorStart(query, flags);
}

static void end(QueryDesc *query)
{
    standard_ExecutorEnd(query);
    is_armed = false;
}

static void end_transaction(XactEvent event, void *argument)
{
    is_armed = false;
    allocations = 0;
}

static int find_code(struct dl_phdr_info *object, size_t size, void *argument)
{
    Code *code = !object->dlpi_name[0] ? &server : strstr(object->dlpi_name, "/pg_winnow.so") ? &winnow : NULL;

    for (int i = 0; code && i < object->dlpi_phnum; i++)
        if (object->dlpi_phdr[i].p_type == PT_LOAD && (object->dlpi_phdr[i].p_flags & PF_X))
            *code = (Code) {object->dlpi_addr + object->dlpi_phdr[i].p_vaddr, object->dlpi_phdr[i].p_memsz};
    return 0;
}

/* pg_winnow must have been loaded, and no library with executor hooks. */
void _PG_init(void)
{
    dl_iterate_phdr(find_code, NULL);
    DefineCustomIntVariable("starve.at", "Which allocation fails, or 0.", NULL, &fails_at, 0, 0, INT_MAX, PGC_USERSET, 0, NULL, NULL, NULL);
    DefineCustomBoolVariable("starve.workers", "It fails in workers, not in the leader.", NULL, &in_workers, false, PGC_USERSET, 0, NULL, NULL, NULL);
    DefineCustomBoolVariable("starve.server", "The server's own allocations count too.", NULL, &counts_server, false, PGC_USERSET, 0, NULL, NULL, NULL);
    RegisterXactCallback(end_transaction, NULL);
    earlier_planner = planner_hook;
    planner_hook = plan;
    ExecutorStart_hook = start;
    ExecutorEnd_hook = end;
}
