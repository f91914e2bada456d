/* Names the word in each second of the host's file `sound`, as a device would in that of its microphone.
 * The microcontroller is emulated, so the sound comes and the text goes by semihosting. */
#include <string.h>

#include "spotter.h"
#include "words.h"

/* These are Arm's numbers for the semihosting operations, and for two of their arguments. */
enum { OPEN = 1, WRITE_TEXT = 4, READ = 6, EXIT = 0x18, READ_BINARY = 1, FINISHED = 0x20026 };

static _Alignas(SPOTTER_ALIGNMENT) unsigned char memory[SPOTTER_MEMORY_BYTES];
static float sound[SPOTTER_SOUND_COUNT], scores[SPOTTER_OUTPUT_COUNT];

static int semihosting_call(int operation, const void *arguments) {
    register int r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static void print_line(const char *text) {
    semihosting_call(WRITE_TEXT, text);
    semihosting_call(WRITE_TEXT, "\n");
}

static __attribute__((noinline)) void listen(void) {
    spotter_context *context;
    spotter_status status = spotter_init(&context, memory, sizeof memory, spotter_weights, SPOTTER_WEIGHT_BYTES, 1);
    const int microphone = semihosting_call(OPEN, (uintptr_t[]){(uintptr_t)"sound", READ_BINARY, strlen("sound")});
    while (status == SPOTTER_OK &&
           semihosting_call(READ, (uintptr_t[]){microphone, (uintptr_t)sound, sizeof sound}) == 0) {
        status = spotter_run(context, sound, scores);
        int best = 0;
        for (int word = 1; word < SPOTTER_OUTPUT_COUNT; word++) best = scores[word] > scores[best] ? word : best;
        if (status == SPOTTER_OK) print_line(words[best]);
    }
    if (status != SPOTTER_OK) print_line(spotter_status_text(status));
}

void start(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xF << 20; /* Switches the FPU on. */
    __asm__ volatile("dsb; isb" : : : "memory");
    listen();
    semihosting_call(EXIT, (const void *)FINISHED);
}

extern char stack_top[];
__attribute__((section(".vectors"), used)) static const void *const vectors[] = {stack_top, start};
