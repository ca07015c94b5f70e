/* What a descriptor of the current task stands for, asked of the kernel's own tables. Nothing is remembered, so it does
 * not matter how the task came by it. `descriptors` in the analyzers reads the same bytes. */
#pragma once
#include "kernel.h"

static u64 (*const current_address)(void) = (void *)35;
static long (*const copy_kernel_string)(void *to, u32 size, const void *from) = (void *)115;

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct super_block {
	unsigned long s_magic;
};
struct inode {
	unsigned long i_ino;
	void *i_private;
};
struct dentry_operations {
	void *d_dname;
};
struct hlist_bl_node {
	void *pprev;
};
struct qstr {
	u64 hash_len;
	const u8 *name;
};
struct dentry {
	struct hlist_bl_node d_hash;
	struct dentry *d_parent;
	struct qstr d_name;
	struct inode *d_inode;
	struct dentry_operations *d_op;
	struct super_block *d_sb;
};
struct vfsmount {
	struct dentry *mnt_root;
};
struct mount {
	struct mount *mnt_parent;
	struct dentry *mnt_mountpoint;
	struct vfsmount mnt;
};
struct path {
	struct vfsmount *mnt;
	struct dentry *dentry;
};
struct file {
	struct path f_path;
	struct inode *f_inode;
	void *private_data;
};
struct fdtable {
	unsigned int max_fds;
	struct file **fd;
};
struct files_struct {
	struct fdtable *fdt;
};
struct fs_struct {
	struct path root;
};
struct task_struct___opener {
	struct files_struct *files;
	struct fs_struct *fs;
};
struct proc_ns_operations {
	const char *name;
};
struct ns_common___named {
	struct proc_ns_operations *ops;
};
struct in6_addr {
	u8 any;
};
struct sock_common {
	u32 skc_daddr, skc_rcv_saddr;
	unsigned short skc_dport, skc_family;
	u8 skc_state;
	struct in6_addr skc_v6_daddr, skc_v6_rcv_saddr;
};
struct sock {
	struct sock_common __sk_common;
	unsigned short sk_type, sk_protocol;
	struct socket *sk_socket;
};
struct socket {
	struct file *file;
	struct sock *sk;
};
struct inet_sock {
	unsigned short inet_sport;
};
struct sockaddr_un {
	unsigned short sun_family;
};
struct unix_address {
	int len;
	struct sockaddr_un name[1];
};
struct unix_sock {
	struct unix_address *addr;
	struct sock *peer;
};
#pragma clang attribute pop

enum bpf_func_id___typed { BPF_FUNC_get_current_task_btf = 158 };
/* From Linux 5.11 on, the current task's fields can be read without a call. */
#define HAS_TYPED_TASK __builtin_preserve_enum_value(*(enum bpf_func_id___typed *)BPF_FUNC_get_current_task_btf, 0)
#define OFFSET(place) __builtin_preserve_field_info(place, 0)

/* Each READ is a call, and those are most of the cost. So the head of a structure is copied in one, and a word is taken
 * from that `copy` wherever this kernel has put it that early. */
#define PEEK(copy, place)                                                                                  \
	({                                                                                                 \
		u64 offset = OFFSET(place);                                                                \
		offset + 8 <= sizeof copy ? (typeof(place))*(u64 *)((u8 *)copy + offset) : READ(place);    \
	})

enum { NAMED_FILE = 1, PIPE, SOCKET, ANONYMOUS, NAMESPACE };
enum { IS_DELETED = 1, LACKS_ROOT = 2 };
enum { LONGEST_NAME = 256, LONGEST_PATH = 4096 };

/* A file's names go from its own to the root's child, each with its NUL. A socket has a `socket_head`, then its own
 * address and its peer's. */
struct __attribute__((packed)) descriptor {
	u8 kind, flags;
	/* Kept here and not in a register, so that the verifier finds all turns of a loop alike. */
	volatile unsigned short length;
	u64 inode;
	u8 rest[LONGEST_PATH + LONGEST_NAME];
};

struct __attribute__((packed)) socket_head {
	unsigned short family, type, protocol;
	u8 state, own_length;
	u64 peer_inode;
};

/* Paths end at the reader's root, or else at that of their namespace, as those in /proc do. */
typedef u64 mount_and_entry[2];
MAP(ARRAY, u32, mount_and_entry, 1) readers_root SECTION(".maps");

/* To be called once, by a program that runs in the reader. */
INLINE void note_readers_root(void)
{
	struct fs_struct *folders = READ(((struct task_struct___opener *)current_address())->fs);
	u32 zero = 0;
	u64 *root = map_find(&readers_root, &zero);

	if (root)
		root[0] = (u64)READ(folders->root.mnt), root[1] = (u64)READ(folders->root.dentry);
}

INLINE void add_name(struct descriptor *to, const void *name)
{
	long length = copy_kernel_string(to->rest + MASKED(to->length, LONGEST_PATH - 1), LONGEST_NAME, name);

	to->length += length & ~(length >> 63);
}

/* A short name lies in the entry itself, just after its inode. */
INLINE void add_name_of(struct descriptor *to, struct dentry *entry, u64 *head, u64 room, const u8 *name, u64 length)
{
	enum { SHORT = 32 };
	u64 inside = OFFSET(entry->d_inode) + 8;

	if (inside + SHORT > room || name != (u8 *)entry + inside || length >= SHORT)
		return add_name(to, name);
	u8 *end = to->rest + MASKED(to->length, LONGEST_PATH - 1);

#pragma unroll
	for (int i = 0; i < SHORT / 8; i++)
		((u64 *)end)[i] = *(u64 *)((u8 *)head + inside + 8 * i);
	end[MASKED(length, SHORT - 1)] = 0;
	to->length += length + 1;
}

/* It gives 0 for what lies in no folder. */
INLINE int describe_path(struct descriptor *to, struct vfsmount *place, struct dentry *entry)
{
	enum { DEEPEST = 128 };
	const u64 inside = OFFSET(((struct mount *)0)->mnt);
	struct mount *mount = (void *)place - inside;
	u32 zero = 0;
	u64 *root = map_find(&readers_root, &zero), mount_head[5], head[11];

	copy_kernel(mount_head, sizeof mount_head, mount);
#pragma nounroll
	for (int depth = 0; root && depth < DEEPEST && to->length < LONGEST_PATH; depth++) {
		if ((u64)mount + inside == root[0] && (u64)entry == root[1])
			return 1;
		if (entry == PEEK(mount_head, mount->mnt.mnt_root)) {
			struct mount *outer = PEEK(mount_head, mount->mnt_parent);

			if (outer == mount)
				return 1;
			entry = PEEK(mount_head, mount->mnt_mountpoint), mount = outer;
			copy_kernel(mount_head, sizeof mount_head, mount);
			continue;
		}
		copy_kernel(head, sizeof head, entry);
		struct dentry *parent = PEEK(head, entry->d_parent);

		if (parent == entry && !depth)
			return 0;
		if (parent == entry)
			break;
		if (!depth && !PEEK(head, entry->d_hash.pprev))
			to->flags = IS_DELETED;
		add_name_of(to, entry, head, sizeof head, PEEK(head, entry->d_name.name), PEEK(head, entry->d_name.hash_len) >> 32);
		entry = parent;
	}
	to->flags |= LACKS_ROOT;
	return 1;
}

INLINE u64 copy_unix_address(u8 *to, struct unix_sock *socket)
{
	struct unix_address *address = READ(socket->addr);
	u64 length = address ? MASKED(READ(address->len), 127) : 0;

	return length && !copy_kernel(to, length, &address->name) ? length : 0;
}

INLINE void describe_socket(struct descriptor *to, struct sock *socket)
{
	enum { UNIX = 1, INET = 2, INET6 = 10 };
	struct socket_head *head = (void *)to->rest;
	struct sock_common *common = &socket->__sk_common;
	unsigned short *own = (void *)(head + 1);
	u64 family = READ(common->skc_family), peer_length = 0;

	*head = (struct socket_head){ family, READ(socket->sk_type), READ(socket->sk_protocol), READ(common->skc_state) };
	if (family == INET || family == INET6) {
		/* As in `sockaddr_in` without its padding, and in `sockaddr_in6` without its scope. */
		unsigned short *peer = own + (family == INET ? 4 : 12);

		own[0] = peer[0] = family;
		own[1] = READ(((struct inet_sock *)socket)->inet_sport), peer[1] = READ(common->skc_dport);
		if (family == INET) {
			copy_kernel(own + 2, 4, &common->skc_rcv_saddr), copy_kernel(peer + 2, 4, &common->skc_daddr);
			head->own_length = peer_length = 8;
		} else if (HAS_FIELD(common->skc_v6_daddr)) {
			own[2] = own[3] = peer[2] = peer[3] = 0;
			copy_kernel(own + 4, 16, &common->skc_v6_rcv_saddr), copy_kernel(peer + 4, 16, &common->skc_v6_daddr);
			head->own_length = peer_length = 24;
		}
	} else if (family == UNIX && HAS_FIELD(((struct unix_sock *)0)->peer)) {
		struct sock *peer = READ(((struct unix_sock *)socket)->peer);

		head->own_length = copy_unix_address((u8 *)own, (void *)socket);
		if (peer) {
			struct socket *outer = READ(peer->sk_socket);

			peer_length = copy_unix_address((u8 *)own + MASKED(head->own_length, 127), (void *)peer);
			head->peer_inode = outer ? READ(READ(READ(outer->file)->f_inode)->i_ino) : 0;
		}
	}
	to->length = sizeof *head + head->own_length + peer_length;
}

/* What lies in no folder. */
INLINE void describe_loose(struct descriptor *to, struct file *file, struct dentry *entry)
{
	enum { PIPES = 0x50495045, SOCKETS = 0x534f434b, OTHERS = 0x09041934, NAMESPACES = 0x6e736673, PIDS = 0x50494446 };
	struct inode *inode = READ(entry->d_inode);
	u64 system = READ(READ(entry->d_sb)->s_magic);

	to->inode = READ(inode->i_ino);
	if (system == PIPES) {
		to->kind = PIPE;
	} else if (system == SOCKETS) {
		to->kind = SOCKET;
		describe_socket(to, READ(((struct socket *)READ(file->private_data))->sk));
	} else if (system == NAMESPACES) {
		to->kind = NAMESPACE;
		add_name(to, READ(READ(((struct ns_common___named *)READ(inode->i_private))->ops)->name));
	} else if (system == PIDS) {
		to->kind = ANONYMOUS, to->length = 8;
		__builtin_memcpy(to->rest, &(u8[]){ '[', 'p', 'i', 'd', 'f', 'd', ']', 0 }, 8);
	} else {
		/* A memfd, or a file that was opened by its handle and whose folder is not known. */
		if (system == OTHERS)
			to->kind = ANONYMOUS;
		else
			to->flags = READ(READ(entry->d_op)->d_dname) ? IS_DELETED : LACKS_ROOT;
		add_name(to, READ(entry->d_name.name));
	}
}

INLINE struct file *file_of(u32 number)
{
	struct file **files;

	if (HAS_TYPED_TASK) {
		struct fdtable *table = ((struct task_struct___opener *)current_task())->files->fdt;

		files = number < table->max_fds ? table->fd : 0;
	} else {
		struct fdtable *table = READ(READ(((struct task_struct___opener *)current_address())->files)->fdt);

		files = number < READ(table->max_fds) ? READ(table->fd) : 0;
	}
	return files ? READ(files[number]) : 0;
}

/* Gives the bytes that it has filled, or 0 if no such descriptor is open. */
INLINE u64 describe_descriptor(struct descriptor *to, u32 number)
{
	struct file *file = file_of(number);
	u64 both[2];

	if (!file)
		return 0;
	struct path *path = &file->f_path;

	__asm__ volatile("" : "+r"(path));
	copy_kernel(both, sizeof both, path);
	struct dentry *entry = PEEK(both, path->dentry);

	to->kind = NAMED_FILE, to->flags = 0, to->length = 0, to->inode = 0;
	if (!describe_path(to, PEEK(both, path->mnt), entry))
		describe_loose(to, file, entry);
	return __builtin_offsetof(struct descriptor, rest) + to->length;
}
