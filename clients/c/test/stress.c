/* A hostile game, for the sanitizers: NETWORK HOME BUILD SIDECAR. It prints how many samples were stored, and aborts
 * if a check fails. Each thread records rising turns into the stream `moves`, from its number times a million. */
#define _GNU_SOURCE
#include "peerloom.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define THREADS 4
#define TIMEOUT_MS 120000

static peerloom_node *node;

static int open_descriptors(void) {
    int count = 0;
    for (int descriptor = 0; descriptor < 1024; descriptor++) count += fcntl(descriptor, F_GETFD) >= 0;
    return count;
}

static peerloom_status status(void) {
    peerloom_status now;
    assert(peerloom_get_status(node, &now) == PEERLOOM_OK);
    return now;
}

static void *play(void *argument) {
    struct {
        int32_t turn;
        uint8_t action;
    } moves[100];
    int32_t turn = *(const int32_t *)argument * 1000000;
    peerloom_value values[] = {{"turn", PEERLOOM_INT32, &moves->turn, 1, sizeof *moves},
                               {"action", PEERLOOM_UINT8, &moves->action, 1, sizeof *moves}};
    peerloom_model model;
    for (int round = 0; round < 40; round++) {
        peerloom_episode episode;
        assert(peerloom_begin(node, "moves", round % 2 ? "ada" : NULL, 0, &episode) == PEERLOOM_OK);
        for (size_t size = 1; size <= 100; size += 11) {
            for (size_t i = 0; i < size; i++) moves[i].turn = turn++, moves[i].action = (uint8_t)(i % 4);
            assert(peerloom_record_batch(node, episode, values, 2, size) >= 0);
            assert(peerloom_set_bot(node, episode, (int32_t)size % 2) == PEERLOOM_OK);
        }
        assert(peerloom_follow(node, round % 2 ? "bot" : "ally", round % 3 ? "pair" : "x", "") == PEERLOOM_OK);
        assert(peerloom_newest(node, "ally", &model) == PEERLOOM_NOT_FOUND);
        assert(peerloom_end(node, episode, round % 3, values, 1) == PEERLOOM_OK);
        assert(peerloom_record(node, episode, values, 2) == PEERLOOM_BAD_USE);
        assert(peerloom_flush(node, 0) >= 0);
        usleep(5000);
    }
    char code[PEERLOOM_CODE_BYTES];
    assert(peerloom_erasure_code(node, "ada", code, TIMEOUT_MS) == PEERLOOM_OK && strlen(code) == 29);
    return NULL;
}

static void misuse(void) {
    int32_t one = 1;
    const char *texts[] = {NULL, "\xff"};
    const peerloom_value bad[] = {{NULL, PEERLOOM_INT32, &one, 1, 0},
                                  {"i8", 0, &one, 1, 0},
                                  {"i8", 99, &one, 1, 0},
                                  {"i8", PEERLOOM_INT32, NULL, 1, 0},
                                  {"i8", PEERLOOM_FLOAT16, &one, 1, 0},
                                  {"i8", PEERLOOM_INT32, &one, SIZE_MAX, 0},
                                  {"note", PEERLOOM_TEXT, texts, 1, 0},
                                  {"note", PEERLOOM_TEXT, texts + 1, 1, 0}};
    const peerloom_value twice[] = {{"i8", PEERLOOM_INT32, &one, 1, 0}, {"i8", PEERLOOM_INT32, &one, 1, 0}};
    peerloom_episode episode, first;
    peerloom_model model;
    assert(peerloom_begin(NULL, "kinds", NULL, 0, &episode) == PEERLOOM_BAD_USE && !episode);
    assert(peerloom_begin(node, "kinds", "\xc0\x80", 0, &episode) == PEERLOOM_BAD_USE);
    assert(peerloom_begin(node, "kinds", NULL, 0, &first) == PEERLOOM_OK);
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) assert(peerloom_record(node, first, bad + i, 1) < 0);
    assert(peerloom_record(node, first, twice, 2) == PEERLOOM_BAD_VALUE && strstr(peerloom_error(), "'i8'"));
    assert(peerloom_record(node, first, NULL, 1) == PEERLOOM_BAD_USE);
    assert(peerloom_record_batch(node, first, twice, 1, SIZE_MAX) == PEERLOOM_SYSTEM_ERROR);
    assert(peerloom_record_batch(node, first, twice, 1, 0) == PEERLOOM_OK);
    assert(peerloom_record(node, 0, NULL, 0) < 0 && peerloom_record(node, UINT64_MAX, NULL, 0) < 0);
    assert(peerloom_end(node, first, 3, NULL, 0) < 0 && peerloom_set_consent(node, 2) < 0);
    assert(peerloom_newest(node, "unknown", &model) < 0 && peerloom_newest(node, NULL, &model) < 0);
    assert(peerloom_use(node, "bot", "latest") < 0 && peerloom_wait(node, "bot", NULL, 0) == PEERLOOM_PENDING);
    assert(peerloom_set_ticket(node, "ticket") == PEERLOOM_OK && peerloom_set_ticket(node, NULL) == PEERLOOM_OK);
    for (int i = 0; i < 16400; i++) assert(peerloom_begin(node, "idle", "bob", 0, &episode) == PEERLOOM_OK);
    assert(status().open_episodes == 16384 && peerloom_set_bot(node, first, 1) == PEERLOOM_BAD_USE);
}

static void use_in_a_child(void) {
    int code;
    pid_t child = fork();
    if (!child) {
        peerloom_close(node, 0);
        _exit(peerloom_flush(node, 0) == PEERLOOM_BAD_USE ? 0 : 1);
    }
    assert(waitpid(child, &code, 0) == child && code == 0);
}

int main(int count, char **arguments) {
    pthread_t threads[THREADS];
    int32_t numbers[THREADS];
    int descriptors = open_descriptors();
    assert(count == 5);
    peerloom_options options = {.network = arguments[1], .home = arguments[2], .build = arguments[3], .consent = 1};
    options.spool_bytes = 1 << 18; /* It fills, and its segments turn all the time. */
    options.sidecar = "/nowhere";
    assert(peerloom_open(&options, &node) < 0 && !node);
    options.sidecar = "true";
    assert(peerloom_open(&options, &node) < 0 && !node);
    options.sidecar = arguments[4];
    assert(peerloom_open(&options, &node) == PEERLOOM_OK);
    assert(peerloom_flush(node, TIMEOUT_MS) == PEERLOOM_OK);

    for (int32_t i = 0; i < THREADS; i++) {
        numbers[i] = i;
        assert(pthread_create(&threads[i], NULL, play, &numbers[i]) == 0);
    }
    for (int i = 0; i < 20; i++) {
        assert(peerloom_set_consent(node, 0) == PEERLOOM_OK && peerloom_set_consent(node, 1) == PEERLOOM_OK);
        if (i == 10) assert(status().sidecar_pid && kill((pid_t)status().sidecar_pid, SIGKILL) == 0);
        usleep(5000);
    }
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    assert(peerloom_flush(node, TIMEOUT_MS) == PEERLOOM_OK && status().sidecar_restarts == 1);
    assert(peerloom_forget(node, "nobody", TIMEOUT_MS) == PEERLOOM_NOT_FOUND);
    use_in_a_child();
    misuse();

    peerloom_status last = status();
    const uint64_t *dropped = last.dropped;
    assert(last.samples + dropped[PEERLOOM_NO_CONSENT] + dropped[PEERLOOM_SPOOL_FULL] == THREADS * 40 * 505);
    assert(kill((pid_t)last.sidecar_pid, SIGSTOP) == 0); /* A sidecar that hangs must not hold the game. */
    assert(peerloom_forget(node, "bob", 0) == PEERLOOM_PENDING && status().erasing);
    peerloom_close(node, 100);
    assert(open_descriptors() == descriptors && waitpid(-1, NULL, WNOHANG) < 0 && errno == ECHILD);
    printf("%d\n", (int)last.samples);
    return 0;
}
