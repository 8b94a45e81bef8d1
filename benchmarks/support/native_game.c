/* The C games of benchmarks/native.py.
 *
 *   native_game NETWORK HOME SIDECAR play SWAPS                     50 characters at 60 Hz, until that many swaps
 *   native_game NETWORK HOME SIDECAR STREAM FILE ROW_BYTES ROWS     records a file's rows as fast as it can
 */
#define _GNU_SOURCE
#include "streams.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define CHARACTERS 50
#define INPUTS 64
#define FRAME_NS 16666667
#define FRAMES_MAX (60 * 300)
#define TIMEOUT_MS 300000
#define CHECK(condition)                                                                                               \
    ((condition) ? (void)0 : (fprintf(stderr, "%s failed. %s\n", #condition, peerloom_error()), exit(1)))

/* A game would include onnxruntime_c_api.h, which the wheel lacks. These are the places of the functions that this one
 * calls in OrtApi, a table that only ever grows at its end. Each returns NULL, or else an error. */
typedef void (*ort_function)(void);
typedef struct {
    const ort_function *(*get_api)(uint32_t version);
} ort_base;
const ort_base *OrtGetApiBase(void);
static const ort_function *ort;
#define CreateEnv ((void *(*)(int, const char *, void **))ort[3])
#define CreateSession ((void *(*)(void *, const char *, void *, void **))ort[7])
#define Run ((void *(*)(void *, void *, const char **, void **, size_t, const char **, size_t, void **))ort[9])
#define CreateSessionOptions ((void *(*)(void **))ort[10])
#define SetIntraOpNumThreads ((void *(*)(void *, int))ort[24])
#define CreateTensorWithData ((void *(*)(void *, void *, size_t, const int64_t *, size_t, int, void **))ort[49])
#define CreateCpuMemoryInfo ((void *(*)(int, int, void **))ort[69])
#define ReleaseSession ((void (*)(void *))ort[95])
enum { ORT_FLOAT = 1, ORT_INT64 = 7, ORT_LOG_ERRORS = 3 };

typedef struct {
    void *session;
    peerloom_model model;
} policy;

static peerloom_node *node;
static pthread_mutex_t handover = PTHREAD_MUTEX_INITIALIZER;
static policy next; /* From the loader to the game, which leaves its old session here. */
static bool next_is_new;

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* Making and freeing a session are slow, so this thread does both. */
static void *load_versions(void *count) {
    void *environment, *options;
    policy loaded = {0};
    CHECK(!CreateEnv(ORT_LOG_ERRORS, "game", &environment));
    CHECK(!CreateSessionOptions(&options) && !SetIntraOpNumThreads(options, 1));
    for (int i = 0; i < *(const int *)count; i++) {
        CHECK(peerloom_wait(node, "bot", loaded.model.version, TIMEOUT_MS) == PEERLOOM_OK);
        CHECK(peerloom_newest(node, "bot", &loaded.model) == PEERLOOM_OK);
        CHECK(!CreateSession(environment, loaded.model.path, options, &loaded.session));
        pthread_mutex_lock(&handover);
        void *old = next.session;
        next = loaded;
        next_is_new = true;
        pthread_mutex_unlock(&handover);
        if (old) ReleaseSession(old);
    }
    return NULL;
}

static bool swap(policy *playing) {
    if (pthread_mutex_trylock(&handover)) return false;
    bool swapped = next_is_new;
    if (swapped) {
        void *old = playing->session;
        *playing = next;
        next.session = old;
        next_is_new = false;
        CHECK(peerloom_use(node, "bot", playing->model.version) == PEERLOOM_OK);
    }
    pthread_mutex_unlock(&handover);
    return swapped;
}

/* Prints each version as it comes into use. Then, for each frame since the first version, the nanoseconds that its
 * work took and how long after its due time it was done. */
static void play(int swaps) {
    static float seen[CHARACTERS][INPUTS];
    static int64_t actions[CHARACTERS], work_ns[FRAMES_MAX], done_ns[FRAMES_MAX];
    const int64_t shape[] = {CHARACTERS, INPUTS};
    const char *input_name = "seen", *output_name = "action";
    peerloom_episode episodes[CHARACTERS];
    policy playing = {0};
    pthread_t loader;
    void *memory, *input, *output;
    int versions = swaps + 1, used = 0, frames = 0;

    ort = OrtGetApiBase()->get_api(1);
    CHECK(!CreateCpuMemoryInfo(1, 0, &memory));
    CHECK(!CreateTensorWithData(memory, seen, sizeof seen, shape, 2, ORT_FLOAT, &input));
    CHECK(!CreateTensorWithData(memory, actions, sizeof actions, shape, 1, ORT_INT64, &output));
    CHECK(peerloom_follow(node, "bot", "seen:float32[64]", "action:int64[]") == PEERLOOM_OK);
    CHECK(!pthread_create(&loader, NULL, load_versions, &versions));
    for (int i = 0; i < CHARACTERS; i++) CHECK(play_begin(node, NULL, 1, &episodes[i]) == PEERLOOM_OK);

    int64_t due_ns = now_ns();
    for (int frames_left = 60; frames_left; frames_left -= used == versions) {
        for (int i = 0; i < CHARACTERS * INPUTS; i++) seen[i / INPUTS][i % INPUTS] = (float)drand48();
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){due_ns / 1000000000, due_ns % 1000000000},
                        NULL);
        int64_t start_ns = now_ns();
        bool swapped = swap(&playing);
        if (playing.session) CHECK(!Run(playing.session, NULL, &input_name, &input, 1, &output_name, 1, &output));
        for (int i = 0; i < CHARACTERS; i++) {
            play_sample sample = {.action = (uint8_t)actions[i]};
            memcpy(sample.seen, seen[i], sizeof sample.seen);
            CHECK(play_record(node, episodes[i], &sample) == PEERLOOM_OK);
        }
        int64_t end_ns = now_ns();
        if (playing.session) {
            CHECK(frames < FRAMES_MAX);
            work_ns[frames] = end_ns - start_ns;
            done_ns[frames++] = end_ns - due_ns;
        }
        due_ns = due_ns + FRAME_NS > end_ns ? due_ns + FRAME_NS : end_ns;
        used += swapped;
        if (swapped) puts(playing.model.version), fflush(stdout);
    }
    pthread_join(loader, NULL);
    for (int i = 0; i < frames; i++) printf("%lld %lld\n", (long long)work_ns[i], (long long)done_ns[i]);
}

/* Prints the mean microseconds of a call. */
static void record(const char *stream, const char *path, size_t row_bytes, size_t rows) {
    static uint8_t data[1 << 25];
    FILE *file = fopen(path, "rb");
    CHECK(file);
    size_t distinct = fread(data, row_bytes, sizeof data / row_bytes, file);
    fclose(file);
    bool is_frame = strcmp(stream, "frames") == 0;
    peerloom_value value = {"x", is_frame ? PEERLOOM_UINT8 : PEERLOOM_FLOAT32, NULL, row_bytes / (is_frame ? 1 : 4), 0};
    peerloom_episode episode;
    CHECK(distinct && peerloom_begin(node, stream, NULL, 0, &episode) == PEERLOOM_OK);
    int64_t start_ns = now_ns();
    for (size_t i = 0; i < rows; i++) {
        value.data = data + i % distinct * row_bytes;
        CHECK(peerloom_record(node, episode, &value, 1) == PEERLOOM_OK);
    }
    printf("%f\n", (double)(now_ns() - start_ns) / (double)rows / 1000);
}

int main(int count, char **arguments) {
    CHECK(count == 6 || count == 8);
    peerloom_options options = {.network = arguments[1], .home = arguments[2], .sidecar = arguments[3], .consent = 1};
    CHECK(peerloom_open(&options, &node) == PEERLOOM_OK);
    CHECK(peerloom_flush(node, TIMEOUT_MS) == PEERLOOM_OK); /* The sidecar has finished starting. */
    if (count == 6) play(atoi(arguments[5]));
    else record(arguments[4], arguments[5], strtoul(arguments[6], NULL, 10), strtoul(arguments[7], NULL, 10));
    CHECK(peerloom_flush(node, TIMEOUT_MS) == PEERLOOM_OK);
    peerloom_close(node, TIMEOUT_MS);
    return 0;
}
