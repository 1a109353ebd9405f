/*
 * Stands in for other extensions:
 * - a planner hook that, like a sharding one, numbers the tables of every statement, and runs the text of some in its own way;
 * - a node that, like a compressing one, runs the writes to some tables and reads their plans;
 * - a scan of the table "remote" that, like a sharding one's, must be found by lefttree alone;
 * - a hook that, like a compressing one, makes its own paths of stock's aggregates;
 * - a table access method that is not the heap;
 * - a library that takes all spare shared memory, or nearly all DSM segments.
 */
#include "postgres.h"

#include "access/tableam.h"
#include "catalog/pg_am.h"
#include "catalog/pg_class.h"
#include "executor/executor.h"
#include "fmgr.h"
#include "nodes/extensible.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/paths.h"
#include "optimizer/planner.h"
#include "parser/parsetree.h"
#include "storage/dsm.h"
#include "storage/shmem.h"
#include "utils/lsyscache.h"
#include "utils/ruleutils.h"

PG_MODULE_MAGIC;

void _PG_init(void);

static planner_hook_type earlier_planner;
static create_upper_paths_hook_type earlier_upper_paths;
static set_rel_pathlist_hook_type earlier_table_paths;

static void begin_scan(CustomScanState *node, EState *estate, int flags)
{
    Plan *plan = estate->es_plannedstmt->planTree;

    while (plan && plan != node->ss.ps.plan)
        plan = plan->lefttree;
    if (!plan)
        ereport(ERROR, errmsg("the remote scan is hidden"));
}

static void do_nothing(CustomScanState *node) {}

/* Reports the text that it would send to its shards, and returns no rows. */
static TupleTableSlot *run_scan(CustomScanState *node)
{
    ereport(LOG, errmsg("sent: %s", strVal(linitial(((CustomScan *) node->ss.ps.plan)->custom_private))));
    return NULL;
}

static const CustomExecMethods exec_methods = {"Elsewhere", begin_scan, run_scan, do_nothing, do_nothing};

static Node *create_state(CustomScan *scan)
{
    CustomScanState *state = makeNode(CustomScanState);

    state->methods = &exec_methods;
    return (Node *) state;
}

static const CustomScanMethods scan_methods = {"Elsewhere", create_state};

static Plan *plan_remote(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *outputs, List *clauses, List *children)
{
    CustomScan *scan = makeNode(CustomScan);

    scan->methods = &scan_methods;
    scan->custom_private = list_make1(makeString("remote"));
    scan->scan.plan.targetlist = outputs;
    scan->custom_scan_tlist = copyObject(outputs);
    return &scan->scan.plan;
}

static const CustomPathMethods remote_path_methods = {"Elsewhere", plan_remote};

static void scan_remotely(PlannerInfo *root, RelOptInfo *rel, Index index, RangeTblEntry *table)
{
    CustomPath *path = makeNode(CustomPath);

    if (earlier_table_paths)
        earlier_table_paths(root, rel, index, table);
    if (table->rtekind != RTE_RELATION || strcmp(get_rel_name(table->relid), "remote"))
        return;
    path->path = *(Path *) linitial(rel->pathlist);
    path->path.type = T_CustomPath;
    path->path.pathtype = T_CustomScan;
    path->methods = &remote_path_methods;
    rel->pathlist = list_make1(path);
    rel->partial_pathlist = NIL;
}

/* Keeps a list of integers in a field that a table's range table entry does not otherwise use. */
static bool number_tables(Node *node, void *count)
{
    if (node && IsA(node, Query))
        return query_tree_walker((Query *) node, number_tables, count, QTW_EXAMINE_RTES_BEFORE);
    if (!node || !IsA(node, RangeTblEntry))
        return expression_tree_walker(node, number_tables, count);
    if (((RangeTblEntry *) node)->rtekind == RTE_RELATION && ((RangeTblEntry *) node)->relkind != RELKIND_VIEW)
        ((RangeTblEntry *) node)->values_lists = list_make1_int(++*(int *) count);
    return false;
}

/* Plans each input of a set operation by itself, as if to fetch it. */
static void plan_inputs(Query *query)
{
    ListCell *cell;

    foreach(cell, query->rtable)
    {
        Query *inner = ((RangeTblEntry *) lfirst(cell))->subquery;

        if (inner && query->setOperations)
            planner(copyObject(inner), NULL, 0, NULL);
        else if (inner)
            plan_inputs(inner);
    }
}

static PlannedStmt *plan(Query *query, const char *text, int options, ParamListInfo params)
{
    char *sent = NULL;
    PlannedStmt *statement;
    int tables = 0;

    number_tables((Node *) query, &tables);
    if (tables && text && strstr(text, "sharded") && !strstr(text, "winnow.explain"))
    {
        sent = pg_get_querydef(copyObject(query), false);
        plan_inputs(query);
    }
    statement = (earlier_planner ? earlier_planner : standard_planner)(query, text, options, params);
    if (sent)
    {
        CustomScan *scan = makeNode(CustomScan);

        scan->methods = &scan_methods;
        scan->custom_private = list_make1(makeString(sent));
        scan->scan.plan.total_cost = statement->planTree->total_cost;
        statement->planTree = &scan->scan.plan;
    }
    return statement;
}

/* Whether it scans the target with no qual, and has none of stock's joins above that. */
static bool takes_every_row(Plan *plan, Index target)
{
    ListCell *child;

    if (!plan || IsA(plan, NestLoop) || IsA(plan, MergeJoin) || IsA(plan, HashJoin))
        return false;
    if (IsA(plan, SeqScan))
        return ((Scan *) plan)->scanrelid == target && !plan->qual;
    foreach(child, IsA(plan, CustomScan) ? ((CustomScan *) plan)->custom_plans : NIL)
        if (takes_every_row(lfirst(child), target))
            return true;
    return takes_every_row(plan->lefttree, target);
}

static void begin_write(CustomScanState *node, EState *estate, int flags)
{
    ModifyTable *write = linitial(((CustomScan *) node->ss.ps.plan)->custom_plans);

    if (takes_every_row(write->plan.lefttree, linitial_int(write->resultRelations)))
        ereport(ERROR, errmsg("every batch is dropped"));
    node->custom_ps = list_make1(ExecInitNode(&write->plan, estate, flags));
}

static TupleTableSlot *run_write(CustomScanState *node)
{
    return ExecProcNode(linitial(node->custom_ps));
}

static void end_write(CustomScanState *node)
{
    ExecEndNode(linitial(node->custom_ps));
}

static const CustomExecMethods write_exec_methods = {"Batches", begin_write, run_write, end_write, do_nothing};

static Node *create_write_state(CustomScan *scan)
{
    CustomScanState *state = makeNode(CustomScanState);

    state->methods = &write_exec_methods;
    return (Node *) state;
}

static const CustomScanMethods write_methods = {"Batches", create_write_state};

static Plan *plan_write(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *outputs, List *clauses, List *children)
{
    CustomScan *scan = makeNode(CustomScan);

    scan->methods = &write_methods;
    scan->custom_plans = children;
    /* The planner wants these columns of any topmost node but a ModifyTable. No row is returned. */
    scan->scan.plan.targetlist = copyObject(root->processed_tlist);
    scan->custom_scan_tlist = copyObject(root->processed_tlist);
    return &scan->scan.plan;
}

static const CustomPathMethods write_path_methods = {"Batches", plan_write};

/* Runs the writes to the table "batched", which may have no RETURNING. */
static void wrap_writes(PlannerInfo *root, UpperRelationKind stage, RelOptInfo *input, RelOptInfo *output, void *extra)
{
    Index target = root->parse->resultRelation;
    ListCell *cell;

    if (earlier_upper_paths)
        earlier_upper_paths(root, stage, input, output, extra);
    if (stage == UPPERREL_GROUP_AGG && !IsA(linitial(output->pathlist), CustomPath))
        ereport(LOG, errmsg("stock's aggregate is at hand"));
    if (stage != UPPERREL_FINAL || !target || strcmp(get_rel_name(rt_fetch(target, root->parse->rtable)->relid), "batched"))
        return;
    foreach(cell, output->pathlist)
    {
        CustomPath *path = makeNode(CustomPath);

        path->path = *(Path *) lfirst(cell);
        path->path.type = T_CustomPath;
        path->path.pathtype = T_CustomScan;
        path->custom_paths = list_make1(lfirst(cell));
        path->methods = &write_path_methods;
        lfirst(cell) = path;
    }
}

void _PG_init(void)
{
    earlier_upper_paths = create_upper_paths_hook;
    create_upper_paths_hook = wrap_writes;
    earlier_table_paths = set_rel_pathlist_hook;
    set_rel_pathlist_hook = scan_remotely;
    earlier_planner = planner_hook;
    planner_hook = plan;
}

static bool next_even_row(TableScanDesc scan, ScanDirection direction, TupleTableSlot *slot)
{
    bool is_null;

    while (GetHeapamTableAmRoutine()->scan_getnextslot(scan, direction, slot))
        if (DatumGetInt32(slot_getattr(slot, 1, &is_null)) % 2 == 0)
            return true;
    return false;
}

static Oid toast_in_heap(Relation table)
{
    return HEAP_TABLE_AM_OID;
}

PG_FUNCTION_INFO_V1(even_rows_handler);

/* Stores rows as the heap does, and shows only those whose first column is even. */
Datum even_rows_handler(PG_FUNCTION_ARGS)
{
    static TableAmRoutine routine;

    routine = *GetHeapamTableAmRoutine();
    routine.scan_getnextslot = next_even_row;
    routine.relation_toast_am = toast_in_heap;
    PG_RETURN_POINTER(&routine);
}

PG_FUNCTION_INFO_V1(hoard);

Datum hoard(PG_FUNCTION_ARGS)
{
    while (ShmemAllocNoError(1))
        ;
    PG_RETURN_VOID();
}

PG_FUNCTION_INFO_V1(leave_segments);

/* Takes all but this many of the free segments, until the connection ends. */
Datum leave_segments(PG_FUNCTION_ARGS)
{
    List *segments = NIL;
    dsm_segment *segment;
    ListCell *cell;

    while ((segment = dsm_create(1, DSM_CREATE_NULL_IF_MAXSEGMENTS)))
        segments = lappend(segments, segment);
    foreach(cell, segments)
        (foreach_current_index(cell) < PG_GETARG_INT32(0) ? dsm_detach : dsm_pin_mapping)(lfirst(cell));
    PG_RETURN_VOID();
}
