/* Prints, for each 32 ms of a WAV file, when it starts and the probability that it is speech, by Silero VAD.
 * docs/c.md has the commands that make vad.h and vad.o. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vad.h"

/* The model reads a frame of samples, after the end of the frame before. */
enum { RATE = 16000, FRAME = 512, CONTEXT = 64 };
enum { PCM = 1, EXTENSIBLE = 0xFFFE };

static void fail(const char *problem) {
    fprintf(stderr, "vad: %s\n", problem);
    exit(2);
}

static uint32_t little_endian(const unsigned char *bytes, int count) {
    uint32_t value = 0;
    while (count--) value = value << 8 | bytes[count];
    return value;
}

/* Leaves the file at its first sample, and returns how many there are. */
static uint32_t find_samples(FILE *file) {
    unsigned char head[12], format[16] = {0};
    if (!fread(head, sizeof head, 1, file) || memcmp(head, "RIFF", 4) || memcmp(head + 8, "WAVE", 4))
        fail("this is not a WAV file");
    for (;;) {
        if (!fread(head, 8, 1, file)) fail("the file ends before its samples");
        long size = little_endian(head + 4, 4);
        if (!memcmp(head, "data", 4)) break;
        if (!memcmp(head, "fmt ", 4) && size >= (long)sizeof format) size -= fread(format, 1, sizeof format, file);
        if (fseek(file, size + size % 2, SEEK_CUR)) fail("cannot seek in the file");
    }
    uint32_t encoding = little_endian(format, 2), channels = little_endian(format + 2, 2);
    uint32_t rate = little_endian(format + 4, 4), bits = little_endian(format + 14, 2);
    if ((encoding != PCM && encoding != EXTENSIBLE) || channels != 1 || rate != RATE || bits != 16)
        fail("the samples must be 16-bit PCM, mono, at 16 kHz");
    return little_endian(head + 4, 4) / 2;
}

int main(int argc, char **argv) {
    static char workspace[VAD_WORKSPACE_BYTES];
    static vad_state state;
    static float window[CONTEXT + FRAME];
    const int64_t rate = RATE;

    if (argc != 2) fail("usage: vad FILE.wav");
    FILE *file = fopen(argv[1], "rb");
    if (!file) return perror(argv[1]), 2;
    uint32_t total = find_samples(file);

    for (uint32_t start = 0; start < total; start += FRAME) {
        unsigned char bytes[2 * FRAME] = {0}; /* silence fills the last frame */
        if (!fread(bytes, 2, total - start < FRAME ? total - start : FRAME, file)) break;
        memmove(window, window + FRAME, CONTEXT * sizeof *window);
        for (int at = 0; at < FRAME; at++) window[CONTEXT + at] = (int16_t)little_endian(bytes + 2 * at, 2) / 32768.0f;

        float speech;
        int code = vad_run(workspace, sizeof workspace, &state, window, &rate, &speech);
        if (code != VAD_OK) fail(vad_error(code));
        printf("%.3f %.4f\n", (double)start / RATE, speech);
    }
    return fclose(file);
}
