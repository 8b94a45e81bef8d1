/* Peerloom for games in C and C++, and for engines that bind C. The manual is docs/c.md.
 *
 * Any thread may call any function, but none may use a node once peerloom_close has begun. Only the functions that
 * take a timeout wait, and peerloom_open. All text is UTF-8 and ends with a NUL, paths on Windows too. The library
 * keeps no pointer that it is given.
 */
#ifndef PEERLOOM_H
#define PEERLOOM_H

#include <stddef.h>
#include <stdint.h>

#if defined(PEERLOOM_EXPORT) && defined(_WIN32)
#define PEERLOOM_API __declspec(dllexport)
#elif defined(PEERLOOM_EXPORT)
#define PEERLOOM_API __attribute__((visibility("default")))
#else
#define PEERLOOM_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct peerloom_node peerloom_node;
typedef uint64_t peerloom_episode; /* Never 0. Using one that has ended is an error, and does no harm. */

/* Negative results are mistakes or failures, and peerloom_error describes them. */
typedef enum {
    PEERLOOM_OK = 0,
    PEERLOOM_DROPPED = 1,      /* Samples were not stored, or a flush is held back. peerloom_get_status says why. */
    PEERLOOM_PENDING = 2,      /* The timeout has passed. The request stands. */
    PEERLOOM_NOT_FOUND = 3,    /* There is no such version yet, or no player of that name. */
    PEERLOOM_BAD_VALUE = -1,   /* A value does not fit its field. Nothing of the call is stored. */
    PEERLOOM_BAD_USE = -2,     /* Another argument is wrong. */
    PEERLOOM_SYSTEM_ERROR = -3 /* Memory, the disk or the sidecar failed. */
} peerloom_result;

/* The message of this thread's last negative result. It stays valid until the thread's next one. */
PEERLOOM_API const char *peerloom_error(void);

/* ---- The node ---- */

/* Zero it, then set what you need. Zero and NULL stand for the defaults. */
typedef struct {
    const char *network;    /* Required: the network.json that ships with the game. */
    const char *sidecar;    /* Required: the path of peerloom-micro. In development, "peerloom" finds the command. */
    const char *home;       /* A folder of the player's. By default, one in the user's application data. */
    const char *build;      /* Up to 128 characters that every sample carries. */
    uint64_t spool_bytes;   /* Room for samples that are not sealed yet: 512 MiB. */
    uint64_t outbox_bytes;  /* Room for shards that are not acknowledged yet: 128 MiB. */
    uint32_t seal_after_ms; /* How long samples wait to be sealed: 20 s. */
    int32_t consent;        /* 1 if the player has agreed. */
} peerloom_options;

/* Starts the sidecar, and waits until it has read the network file. A full or read-only disk, or another instance
 * in the same home, is no error: samples are then dropped. On failure *node is NULL, which every function refuses. */
PEERLOOM_API peerloom_result peerloom_open(const peerloom_options *options, peerloom_node **node);

/* Abandons open episodes, gives what was recorded up to timeout_ms to go out, and frees the node. */
PEERLOOM_API void peerloom_close(peerloom_node *node, uint32_t timeout_ms);

/* Without consent nothing is recorded, and nothing recorded earlier is sent. */
PEERLOOM_API peerloom_result peerloom_set_consent(peerloom_node *node, int32_t given);

/* Upload under this ticket from the studio's login, or with NULL under none. */
PEERLOOM_API peerloom_result peerloom_set_ticket(peerloom_node *node, const char *ticket);

/* ---- Recording ---- */

typedef enum {
    PEERLOOM_BOOL = 1, /* One byte. */
    PEERLOOM_INT8 = 2,
    PEERLOOM_INT16 = 3,
    PEERLOOM_INT32 = 4,
    PEERLOOM_INT64 = 5,
    PEERLOOM_UINT8 = 6,
    PEERLOOM_UINT16 = 7,
    PEERLOOM_UINT32 = 8,
    PEERLOOM_UINT64 = 9,
    PEERLOOM_FLOAT16 = 10, /* Its bits, and only for a float16 field. */
    PEERLOOM_FLOAT32 = 11,
    PEERLOOM_FLOAT64 = 12,
    PEERLOOM_TEXT = 13 /* A const char *. */
} peerloom_type;

/* One field's value. Its type need not be the field's dtype: a number is stored exactly or refused, except that floats
 * round to the field's precision. An identifier takes text or an integer, and a timestamp seconds since 1970.
 *
 * For a list, count is the number of elements in its items, which may be 0. Or else another value, an integer named
 * "_count_" and the list's name, says how many of those items each sample uses. */
typedef struct {
    const char *name;
    int32_t type;     /* A peerloom_type: what data points to. */
    const void *data; /* The elements, in row-major order. */
    size_t count;     /* Elements in one sample: 1 for a single value. */
    size_t stride;    /* In a batch, bytes from one sample's elements to the next's. 0 if nothing lies between. */
} peerloom_value;

typedef enum { PEERLOOM_TERMINATED = 0, PEERLOOM_TRUNCATED = 1, PEERLOOM_ABANDONED = 2 } peerloom_ending;

/* Starts an episode. A server names the player, and the name stays on it. Elsewhere player is NULL. */
PEERLOOM_API peerloom_result peerloom_begin(peerloom_node *node, const char *stream, const char *player, int32_t bot,
                                            peerloom_episode *episode);

/* Copies one sample. A field with a default may be left out. */
PEERLOOM_API peerloom_result peerloom_record(peerloom_node *node, peerloom_episode episode,
                                             const peerloom_value *values, size_t count);

/* Copies consecutive samples, from columns or from an array of structs. */
PEERLOOM_API peerloom_result peerloom_record_batch(peerloom_node *node, peerloom_episode episode,
                                                   const peerloom_value *values, size_t count, size_t samples);

/* Sets some episode-level fields, which are stored when the episode ends. */
PEERLOOM_API peerloom_result peerloom_outcome(peerloom_node *node, peerloom_episode episode,
                                              const peerloom_value *values, size_t count);

/* Marks the samples from here on as a bot's, or as a person's. */
PEERLOOM_API peerloom_result peerloom_set_bot(peerloom_node *node, peerloom_episode episode, int32_t bot);

/* Ends an episode with a peerloom_ending. last holds any fields seen after the last sample, or is NULL. */
PEERLOOM_API peerloom_result peerloom_end(peerloom_node *node, peerloom_episode episode, int32_t ending,
                                          const peerloom_value *last, size_t count);

/* OK once all that was recorded is acknowledged, in open episodes too. DROPPED if that cannot happen, for want of
 * consent or of the home. With a timeout of 0 it only asks, and the status tells when it is done. */
PEERLOOM_API peerloom_result peerloom_flush(peerloom_node *node, uint32_t timeout_ms);

/* ---- Erasure ---- */

/* Erases what a named player, or with NULL this whole device, has contributed. OK once the network has accepted it.
 * After PENDING the request stands, through restarts too. It always waits for the disk to store the request. */
PEERLOOM_API peerloom_result peerloom_forget(peerloom_node *node, const char *player, uint32_t timeout_ms);

#define PEERLOOM_CODE_BYTES 80

/* A code to show the player, with which the studio can erase their play after this home is gone.
 * After PENDING, call it again. */
PEERLOOM_API peerloom_result peerloom_erasure_code(peerloom_node *node, const char *player,
                                                   char code[PEERLOOM_CODE_BYTES], uint32_t timeout_ms);

/* ---- Models ---- */

typedef struct {
    char version[72]; /* 64 hexadecimal digits. */
    char path[4096];  /* A self-contained .onnx file, verified against the studio's signature. */
} peerloom_model;

/* Asks for a model's versions. inputs names what the game can feed it, and outputs what the game reads, with spaces
 * between: "board legal", or more exactly "board:float32[8,8] legal:bool[20]". Only a version that fits is offered, so
 * a later release cannot break this build. */
PEERLOOM_API peerloom_result peerloom_follow(peerloom_node *node, const char *name, const char *inputs,
                                             const char *outputs);

/* The newest verified version. NOT_FOUND while there is none, or when the studio has withdrawn it: the game's fallback
 * should then play. It is cheap enough to call on every frame. */
PEERLOOM_API peerloom_result peerloom_newest(peerloom_node *node, const char *name, peerloom_model *model);

/* Waits until peerloom_newest would give something else than `version`, where NULL stands for NOT_FOUND. */
PEERLOOM_API peerloom_result peerloom_wait(peerloom_node *node, const char *name, const char *version,
                                           uint32_t timeout_ms);

/* States which version plays from now on, or with NULL that the game's fallback does. Samples carry it. */
PEERLOOM_API peerloom_result peerloom_use(peerloom_node *node, const char *name, const char *version);

/* ---- Values that the studio sets or experiments with ---- */

#define PEERLOOM_VALUE_BYTES 1024

/* Each puts the value in place of the default that its last argument holds. After NOT_FOUND the default is untouched:
 * there is no value, it is of the other kind, or this device's arm keeps the default. They never wait, and episodes
 * count for an experiment once the game has read its value. A boolean is the number 0 or 1, and a list or an object
 * is text, as JSON. */
PEERLOOM_API peerloom_result peerloom_get_number(peerloom_node *node, const char *name, double *value);
PEERLOOM_API peerloom_result peerloom_get_text(peerloom_node *node, const char *name, char text[PEERLOOM_VALUE_BYTES]);

/* ---- The device's memory ---- */

#define PEERLOOM_MEMORY_SAMPLES 1000 /* The newest are kept, for each model and player. */

/* Adds samples of numbers to a player's history for a model. It outlasts the run, never leaves the device, and is
 * erased by peerloom_forget. DROPPED if the disk refused them. After PENDING they may not have been stored. */
PEERLOOM_API peerloom_result peerloom_remember(peerloom_node *node, const char *model, const char *player,
                                               const peerloom_value *values, size_t count, size_t samples,
                                               uint32_t timeout_ms);

/* Gives one value of every remembered sample, oldest first, to feed to the model's input of that name. *count is how
 * many numbers that makes: 0 for a new player. If they are more than `capacity`, none is written, and it is BAD_USE. */
PEERLOOM_API peerloom_result peerloom_recall(peerloom_node *node, const char *model, const char *player,
                                             const char *name, double *numbers, size_t capacity, size_t *count,
                                             uint32_t timeout_ms);

/* ---- Status ---- */

typedef enum {
    PEERLOOM_NO_CONSENT = 0,
    PEERLOOM_SPOOL_FULL = 1,
    PEERLOOM_DISK_FULL = 2,
    PEERLOOM_READ_ONLY = 3,
    PEERLOOM_HOME_IN_USE = 4,
    PEERLOOM_IDLE_REPEAT = 5,
    PEERLOOM_REASONS = 6
} peerloom_reason;

typedef struct {
    uint64_t samples;                   /* Stored in this run. */
    uint64_t dropped[PEERLOOM_REASONS]; /* By peerloom_reason. */
    uint64_t undeclared;                /* Values that were left out, since the stream declares no such field. */
    uint64_t open_episodes;
    uint64_t sidecar_pid; /* 0 while there is none. */
    uint64_t sidecar_restarts;
    int32_t consent;
    int32_t flushing;  /* A flush has not been answered yet. */
    int32_t erasing;   /* The network has yet to accept an erasure, from this run or an earlier one. */
    char problem[508]; /* What last kept the sidecar from its work, or empty. */
} peerloom_status;

PEERLOOM_API peerloom_result peerloom_get_status(peerloom_node *node, peerloom_status *status);

#ifdef __cplusplus
}
#endif

#endif
