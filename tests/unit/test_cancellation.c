/* Cancellation of worker jobs. */
#include "unit.h"
#include "walpost/util/cancellation.h"

static void a_scope_cancels_only_the_jobs_that_are_unfinished(void **)
{
    struct cancel_scope scope = {};
    struct cancel_token finished, first, second, later;
    cancel_scope_add_token(&scope, &first);
    cancel_scope_add_token(&scope, &finished);
    cancel_scope_add_token(&scope, &second);
    assert_true(cancel_token_release(&finished));
    cancel_scope_cancel_all(&scope);
    cancel_scope_add_token(&scope, &later);
    assert_false(cancel_token_release(&first));
    assert_false(cancel_token_release(&second));
    assert_true(cancel_token_release(&later));
    assert_null(scope.tokens);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_scope_cancels_only_the_jobs_that_are_unfinished),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
