#include "walpost/util/cancellation.h"

#include <stddef.h>
#include <utlist.h>

void cancel_scope_add_token(struct cancel_scope *scope, struct cancel_token *token)
{
    token->scope = scope;
    DL_APPEND(scope->tokens, token);
}

void cancel_scope_cancel_all(struct cancel_scope *scope)
{
    for (struct cancel_token *token = scope->tokens; token; token = token->next)
        token->scope = nullptr;
    scope->tokens = nullptr;
}

bool cancel_token_release(struct cancel_token *token)
{
    if (!token->scope)
        return false;
    DL_DELETE(token->scope->tokens, token);
    return true;
}
