/*
 * posts.c
 *		The tenants that this transaction puts on the agenda when it ends.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/resowner.h"

#include "commit/posts.h"
#include "commit/prepared.h"

PG_FUNCTION_INFO_V1(eventloom_wake);
PG_FUNCTION_INFO_V1(eventloom_post);

#define FEW_POSTS 4

/* It is its own hash key, so every byte is set. */
typedef struct Post
{
	AgendaKey key;
	bool timed;
	char tenant[MAX_TENANT_BYTES + 1];
} Post;

static struct
{
	int count; /* in `few` */
	Post few[FEW_POSTS];
	HTAB *others;
	TransactionId preparing;
} pending;

void
posts_add(AgendaKey key, const text *tenant, bool timed)
{
	Post post;

	(void) agenda_attach();
	wakeup_attach();
	memset(&post, 0, sizeof(post));
	post.key = key;
	post.timed = timed;
	if (tenant != NULL)
		text_to_cstring_buffer(tenant, post.tenant, sizeof(post.tenant));

	for (int i = 0; i < pending.count; i++)
		if (pending.few[i].key == key && pending.few[i].timed == timed &&
			strcmp(pending.few[i].tenant, post.tenant) == 0)
			return;
	if (pending.count < FEW_POSTS)
	{
		pending.few[pending.count++] = post;
		return;
	}
	if (pending.others == NULL)
		pending.others = hash_create("eventloom posts", 16,
									 &(HASHCTL){.keysize = sizeof(Post),
												.entrysize = sizeof(Post),
												.hcxt = TopTransactionContext},
									 HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	(void) hash_search(pending.others, &post, HASH_ENTER, NULL);
}

static void
for_each_post(void (*act)(const Post *post, void *state), void *state)
{
	HASH_SEQ_STATUS scan;
	const Post *post;

	for (int i = 0; i < pending.count; i++)
		act(&pending.few[i], state);
	if (pending.others == NULL)
		return;
	hash_seq_init(&scan, pending.others);
	while ((post = hash_seq_search(&scan)) != NULL)
		act(post, state);
}

static void
deliver(const Post *post, void *topics)
{
	*(int *) topics |= agenda_deliver(MyDatabaseId, post->key, post->tenant, post->timed);
}

void
posts_deliver_early(void)
{
	int topics = 0;

	for_each_post(deliver, &topics);
}

static void
keep_for_prepared(const Post *post, void *has_room)
{
	if (*(bool *) has_room)
		*(bool *) has_room = prepared_note(pending.preparing, post->tenant);
}

static void
on_transaction(XactEvent event, void *arg)
{
	bool has_room = true;

	if (pending.count == 0)
		return;
	if (event == XACT_EVENT_PRE_PREPARE)
	{
		pending.preparing = GetTopTransactionId();
		prepared_make_room();
	}
	else if (event == XACT_EVENT_PREPARE)
		for_each_post(keep_for_prepared, &has_room);
}

/* Runs after the transaction's locks are released. It must not fail. */
static void
on_resource_release(ResourceReleasePhase phase, bool is_commit, bool is_top_level, void *arg)
{
	int topics = 0;

	if (pending.count == 0 || phase != RESOURCE_RELEASE_AFTER_LOCKS || !is_top_level)
		return;
	for_each_post(deliver, &topics);
	pending.count = 0;
	pending.others = NULL;
	if (topics & 1 << WAKEUP_RUNNERS)
		wakeup_now(WAKEUP_RUNNERS);
	if (topics & 1 << WAKEUP_CONSUMERS)
		wakeup_now(WAKEUP_CONSUMERS);
}

void
posts_init(void)
{
	RegisterXactCallback(on_transaction, NULL);
	RegisterResourceReleaseCallback(on_resource_release, NULL);
}

/* _wake(tenant) */
Datum
eventloom_wake(PG_FUNCTION_ARGS)
{
	posts_add(AGENDA_EVERY_LIST, PG_ARGISNULL(0) ? NULL : PG_GETARG_TEXT_PP(0), true);
	wakeup_at_commit(WAKEUP_RUNNERS, NULL);
	PG_RETURN_VOID();
}

/* _post(tenant, name, version) */
Datum
eventloom_post(PG_FUNCTION_ARGS)
{
	posts_add(agenda_key(PG_GETARG_TEXT_PP(1), PG_GETARG_INT32(2)), PG_GETARG_TEXT_PP(0), true);
	PG_RETURN_VOID();
}
