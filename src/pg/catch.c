/* Rust cannot call sigsetjmp. See error.rs. */
#include "postgres.h"

bool winnow_catch(void (*call) (void *), void *argument);

static void
restore_handler(sigjmp_buf **outer)
{
	PG_exception_stack = *outer;
}

/* Returns false if the call raised an error, which is left pending. A Rust panic unwinds through this frame. */
bool
winnow_catch(void (*call) (void *), void *argument)
{
	sigjmp_buf *outer __attribute__((cleanup(restore_handler), unused)) = PG_exception_stack;
	volatile bool succeeded = true;

	PG_TRY();
	{
		call(argument);
	}
	PG_CATCH();
	{
		succeeded = false;
	}
	PG_END_TRY();
	return succeeded;
}
