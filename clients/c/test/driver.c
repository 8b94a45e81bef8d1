/* Plays the conformance suite's steps, which it reads as lines. See clients/conformance/README.md. */
#include "peerloom.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORDS_MAX 4096
#define TIMEOUT_MS 120000

static peerloom_node *node;
static peerloom_episode episodes[128];
static char line[1 << 16], text[PEERLOOM_VALUE_BYTES];
static const char *words[WORDS_MAX];
static size_t word_count;
static peerloom_value values[WORDS_MAX];

static void split(void) {
    line[strcspn(line, "\r\n")] = 0;
    memset(words, 0, sizeof words);
    word_count = 0;
    for (char *word = line; word && word_count < WORDS_MAX - 1;) {
        words[word_count++] = word;
        word = strchr(word, '\t');
        if (word) *word++ = 0;
    }
}

/* Fills `values` from the words that start at `at`, and returns how many there are. */
static size_t read_values(size_t at, size_t samples) {
    static int64_t integers[WORDS_MAX];
    static double reals[WORDS_MAX];
    static uint8_t flags[WORDS_MAX];
    size_t count = 0;
    while (at + 2 < word_count) {
        peerloom_value *value = &values[count++];
        size_t first = at + 3, elements = strtoul(words[at + 2], NULL, 10);
        for (size_t i = first; i < first + elements; i++) {
            integers[i] = strtoll(words[i], NULL, 10);
            reals[i] = strtod(words[i], NULL);
            flags[i] = (uint8_t)integers[i];
        }
        char kind = words[at + 1][0];
        if (kind == 'b') *value = (peerloom_value){words[at], PEERLOOM_BOOL, flags + first, 0, 0};
        if (kind == 'i') *value = (peerloom_value){words[at], PEERLOOM_INT64, integers + first, 0, 0};
        if (kind == 'f') *value = (peerloom_value){words[at], PEERLOOM_FLOAT64, reals + first, 0, 0};
        if (kind == 't') *value = (peerloom_value){words[at], PEERLOOM_TEXT, words + first, 0, 0};
        value->count = elements / samples;
        at = first + elements;
    }
    return count;
}

static peerloom_result play_with(const char *name, const char *version) {
    peerloom_model model;
    peerloom_result result = peerloom_follow(node, name, "pair", "scaled");
    while (!result && peerloom_newest(node, name, &model) >= 0 && strcmp(model.version, version ? version : "") != 0)
        result = peerloom_wait(node, name, model.version, TIMEOUT_MS);
    if (result) return result;
    snprintf(text, sizeof text, "%.1000s", model.path);
    return peerloom_use(node, name, version);
}

static peerloom_result read_value(const char *name, const char *kind, const char *fallback) {
    double number = strtod(fallback, NULL);
    snprintf(text, sizeof text, "%.1000s", fallback);
    peerloom_result result =
        kind[0] == 't' ? peerloom_get_text(node, name, text) : peerloom_get_number(node, name, &number);
    if (kind[0] != 't') snprintf(text, sizeof text, "%.17g", number);
    return result == PEERLOOM_NOT_FOUND ? PEERLOOM_OK : result;
}

static peerloom_result describe(void) {
    peerloom_status s;
    peerloom_result result = peerloom_get_status(node, &s);
    for (char *c = s.problem; *c; c++)
        if (*c < ' ' || *c == '"' || *c == '\\') *c = ' ';
    snprintf(text, sizeof text,
             "{\"samples\": %d, \"sidecar_pid\": %d, \"erasing\": %d, \"problem\": \"%s\", \"dropped\": "
             "{\"no_consent\": %d, "
             "\"spool_full\": %d, \"disk_full\": %d, \"read_only\": %d, \"home_in_use\": %d, \"idle_repeat\": %d}}",
             (int)s.samples, (int)s.sidecar_pid, s.erasing, s.problem, (int)s.dropped[0], (int)s.dropped[1],
             (int)s.dropped[2], (int)s.dropped[3], (int)s.dropped[4], (int)s.dropped[5]);
    return result;
}

static peerloom_result recall(void) {
    double numbers[32];
    size_t count, used = 1;
    peerloom_result result = peerloom_recall(node, words[1], words[3], words[2], numbers, 32, &count, TIMEOUT_MS);
    text[0] = '[';
    for (size_t i = 0; !result && i < count; i++)
        used += (size_t)snprintf(text + used, sizeof text - used, i ? " %g" : "%g", numbers[i]);
    snprintf(text + used, sizeof text - used, "]");
    return result;
}

static int is(const char *step) { return strcmp(words[0], step) == 0; }

static peerloom_result step(peerloom_options *options) {
    peerloom_episode *episode = &episodes[words[1] ? words[1][0] & 127 : 0];
    int first = words[1] ? atoi(words[1]) : 0, second = words[2] ? atoi(words[2]) : 0;
    if (is("open")) {
        options->consent = first;
        options->spool_bytes = (uint64_t)second;
        return peerloom_open(options, &node);
    }
    if (is("consent")) return peerloom_set_consent(node, first);
    if (is("begin")) return peerloom_begin(node, words[2], words[4], atoi(words[3]), episode);
    if (is("record")) return peerloom_record(node, *episode, values, read_values(2, 1));
    if (is("batch"))
        return peerloom_record_batch(node, *episode, values, read_values(3, (size_t)second), (size_t)second);
    if (is("outcome")) return peerloom_outcome(node, *episode, values, read_values(2, 1));
    if (is("bot")) return peerloom_set_bot(node, *episode, second);
    if (is("end")) return peerloom_end(node, *episode, second, values, read_values(3, 1));
    if (is("flush")) return peerloom_flush(node, TIMEOUT_MS);
    if (is("forget")) return peerloom_forget(node, words[2], (uint32_t)first);
    if (is("remember"))
        return peerloom_remember(node, words[1], words[3][0] ? words[3] : NULL, values, read_values(4, (size_t)second),
                                 (size_t)second, TIMEOUT_MS);
    if (is("recall")) return recall();
    if (is("code")) return peerloom_erasure_code(node, NULL, text, TIMEOUT_MS);
    if (is("model")) return play_with(words[1], words[2]);
    if (is("value")) return read_value(words[1], words[2], words[3]);
    if (is("status")) return describe();
    if (!is("close")) abort();
    peerloom_close(node, TIMEOUT_MS);
    node = NULL;
    return PEERLOOM_OK;
}

int main(int count, char **arguments) {
    static const char *const results[] = {"failed", "refused", "refused", "ok", "dropped", "pending", "not_found"};
    if (count != 5) return 2;
    peerloom_options options = {
        .network = arguments[1], .home = arguments[2], .build = arguments[3], .sidecar = arguments[4]};
    while (fgets(line, sizeof line, stdin)) {
        split();
        text[0] = 0;
        peerloom_result result = step(&options);
        if (result < 0) snprintf(text, sizeof text, "%s", peerloom_error());
        for (char *c = text; (c = strpbrk(c, "\r\n")) != NULL;) *c = ' ';
        printf("%s\t%s\n", is("flush") && result == PEERLOOM_DROPPED ? "withheld" : results[result + 3], text);
        fflush(stdout);
    }
    peerloom_close(node, 0);
    return 0;
}
