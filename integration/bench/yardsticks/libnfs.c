/*
 * The operations of peer/files.go with libnfs, by NFS version 3. See ../README.md.
 *
 *	libnfs URL OP SIZE DEPTH FILES SECONDS
 *
 * DEPTH workers share one connection and one thread, through libnfs's callbacks.
 */
#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <time.h>

#include <nfsc/libnfs.h>

enum { FILES_PER_DIR = 32, BIG_SIZE = 256 << 20, WRITTEN_SIZE = 16 << 20, READ_AHEAD = 1 << 20 };
enum { DIRECTORY = 2 }; /* NF3DIR */
enum op { OPEN, READ, WRITE, READ_AT, WALK };

static const double warmup = 0.2;

struct worker {
	int id;
	int ready; /* its last operation has ended */
	struct nfsfh *file;
	uint64_t offset;
	char *buf;
};

static struct nfs_context *nfs;
static enum op op;
static int size, files;
static long started, ended, rpcs;

/* The linker's --wrap sends each of libnfs's calls through here. */
int __real_rpc_queue_pdu(void *rpc, void *pdu);
int __wrap_rpc_queue_pdu(void *rpc, void *pdu)
{
	rpcs++;
	return __real_rpc_queue_pdu(rpc, pdu);
}

static double now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}

static void check(int status)
{
	if (status < 0)
		errx(1, "%s", nfs_get_error(nfs));
}

static void finish(struct worker *w)
{
	ended++;
	w->ready = 1;
}

#define CALLBACK(name) static void name(int status, struct nfs_context *context, void *data, void *private)

CALLBACK(closed)
{
	struct worker *w = private;
	check(status);
	w->file = NULL;
	w->offset = 0;
	finish(w);
}

CALLBACK(synced)
{
	struct worker *w = private;
	check(status);
	check(nfs_close_async(nfs, w->file, closed, w));
}

CALLBACK(moved)
{
	struct worker *w = private;
	check(status);
	if (status != size)
		errx(1, "%d bytes of %d moved", status, size);
	if (op != WRITE)
		memcpy(w->buf, data, size); /* as nfs_read does */
	w->offset += size;
	if (op == OPEN || (op == READ && w->offset >= BIG_SIZE))
		check(nfs_close_async(nfs, w->file, closed, w));
	else if (op == WRITE && w->offset >= WRITTEN_SIZE)
		check(nfs_fsync_async(nfs, w->file, synced, w));
	else
		finish(w);
}

static void move(struct worker *w)
{
	if (op == WRITE)
		check(nfs_write_async(nfs, w->file, size, w->buf, moved, w));
	else if (op == READ_AT)
		check(nfs_pread_async(nfs, w->file, random() % (BIG_SIZE / size) * size, size, moved, w));
	else
		check(nfs_read_async(nfs, w->file, size, moved, w));
}

CALLBACK(opened)
{
	struct worker *w = private;
	check(status);
	w->file = data;
	move(w);
}

/* walk lists one directory at a time, as fs.WalkDir does, and adds up the sizes. */
static uint64_t walk(const char *path)
{
	struct nfsdir *dir;
	uint64_t total = 0;
	check(nfs_opendir(nfs, path, &dir));
	for (struct nfsdirent *entry; (entry = nfs_readdir(nfs, dir));) {
		char below[256];
		if (entry->type != DIRECTORY) {
			total += entry->size;
		} else if (entry->name[0] != '.') {
			snprintf(below, sizeof below, "%s/%s", path, entry->name);
			total += walk(below);
		}
	}
	nfs_closedir(nfs, dir);
	return total;
}

static void start(struct worker *w)
{
	char path[64] = "/big";
	int i = started++ % files;
	w->ready = 0;
	if (w->file) {
		move(w);
		return;
	}
	if (op == WALK) {
		snprintf(path, sizeof path, "/small/%d", files);
		if (walk(path) != (uint64_t)files * size)
			errx(1, "the walk missed some files");
		finish(w);
		return;
	}
	if (op == OPEN)
		snprintf(path, sizeof path, "/small/%d/%d/%d/%d", files, i / FILES_PER_DIR / FILES_PER_DIR,
			 i / FILES_PER_DIR % FILES_PER_DIR, i % FILES_PER_DIR);
	if (op == WRITE)
		snprintf(path, sizeof path, "/written/%d", w->id);
	check(nfs_open_async(nfs, path, op == WRITE ? O_WRONLY : O_RDONLY, opened, w));
}

/* run keeps the workers busy for that many seconds, and returns operations a second. */
static double run(struct worker *workers, int depth, double seconds)
{
	long before = ended;
	double from = now(), elapsed;
	while ((elapsed = now() - from) < seconds) {
		int ready = 0;
		for (int i = 0; i < depth; i++) {
			if (workers[i].ready)
				start(&workers[i]);
			ready |= workers[i].ready; /* at once, from the cache */
		}
		if (ready)
			continue;
		struct pollfd socket = { .fd = nfs_get_fd(nfs), .events = nfs_which_events(nfs) };
		if (poll(&socket, 1, 100) < 0)
			err(1, "poll");
		check(nfs_service(nfs, socket.revents));
	}
	return (ended - before) / elapsed;
}

static enum op parse_op(const char *name)
{
	static const struct {
		const char *name;
		enum op op;
	} ops[] = {
		{ "open", OPEN },      { "readfile", OPEN }, { "read", READ }, { "write", WRITE },
		{ "readat", READ_AT }, { "writeat", WRITE }, { "walk", WALK },
	};
	for (size_t i = 0; i < sizeof ops / sizeof *ops; i++)
		if (!strcmp(name, ops[i].name))
			return ops[i].op;
	errx(2, "there is no operation %s", name);
}

int main(int argc, char **argv)
{
	if (argc != 7)
		errx(2, "usage: libnfs URL OP SIZE DEPTH FILES SECONDS");
	op = parse_op(argv[2]);
	size = atoi(argv[3]);
	int depth = atoi(argv[4]);
	files = atoi(argv[5]);

	nfs = nfs_init_context();
	struct nfs_url *url = nfs_parse_url_dir(nfs, argv[1]);
	if (!url)
		check(-1);
	/* Read-ahead would only add a copy to the other operations. */
	if (op == READ)
		nfs_set_readahead(nfs, READ_AHEAD);
	/* A real walk sees each directory once, so the cache would not help it. */
	if (op == WALK)
		nfs_set_dircache(nfs, 0);
	check(nfs_mount(nfs, url->server, url->path));

	struct worker *workers = calloc(depth, sizeof *workers);
	for (int i = 0; i < depth; i++)
		workers[i] = (struct worker){ .id = i, .ready = 1, .buf = calloc(1, size) };
	rpcs = 0;
	run(workers, depth, warmup);
	double rate = run(workers, depth, atof(argv[6]));
	printf("{\"calls_per_s\":%.1f,\"rpcs_per_op\":%.4f}\n", rate, (double)rpcs / started);
	return 0;
}
