/* A simulated libdcmi.so. Its state is a folder of text files, read on every call, so it can change at any time.
 *
 *   driver        settings of the driver as a whole
 *   board         the highest physical ID
 *   chip<N>       the chip with physical ID N
 *   share<N>      exists while that chip has device-share on
 *   vnpu<ID>      a vNPU
 *   log           what the driver was made to do, and any call that overlapped dcmi_init
 *
 * Each file has "key value" lines; driver.py lists the keys. Structs are filled by their offsets in the vendor's
 * header, so that this file shares no mistake with the daemon's declarations.
 */
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_CHIPS = 256, VALUE = 256, PATH = 1024, VNPU = 52, SHARE = 0x8001, DRIVER = -1 };
enum { BAD_ARGUMENT = -8001, INTERNAL = -8005, TIMED_OUT = -8006, NO_DEVICE = -8008, BUSY = -8013, UNSUPPORTED = -8255 };

#define PUT(buffer, offset, type, value) memcpy((char *)(buffer) + (offset), &(type){(type)(value)}, sizeof(type))
/* Declares `chip`, or returns the call's error. */
#define FIND_CHIP(call)                       \
    int chip = enter(call, card, device);     \
    if (chip < 0) return chip

int securec_version(void); /* from libc_sec.so: the real library too needs a second folder, and has no RPATH */

static struct { int physical, card, device; } listed[MAX_CHIPS]; /* dcmi_init's snapshot, by logic ID */
static int listed_count, cards[MAX_CHIPS], card_count;
static atomic_int initializing, hanging;

static const char *path_of(char *path, const char *kind, int id) {
    const char *folder = getenv("SIMULATED_DCMI");
    /* The default is the one writable host folder that every manifest of the plugin mounts. */
    folder = folder ? folder : "/var/lib/kubelet/device-plugins/simulated-dcmi";
    snprintf(path, PATH, id == DRIVER ? "%s/%s" : "%s/%s%d", folder, kind, id);
    return path;
}

static int exists(const char *kind, int id) {
    char path[PATH];
    return access(path_of(path, kind, id), F_OK) == 0;
}

static char *text(const char *kind, int id, const char *key, char *value) {
    char path[PATH], line[VALUE];
    size_t length = strlen(key);
    FILE *file = fopen(path_of(path, kind, id), "re");
    value[0] = 0;
    while (file && fgets(line, sizeof line, file))
        if (!strncmp(line, key, length) && line[length] == ' ') sscanf(line + length, " %255[^\n]", value);
    if (file) fclose(file);
    return value;
}

static long long number(const char *kind, int id, const char *key) {
    char value[VALUE];
    return strtoll(text(kind, id, key, value), NULL, 0);
}

static void record(const char *what, int id) {
    char path[PATH];
    FILE *file = fopen(path_of(path, "log", DRIVER), "ae");
    if (!file) return;
    fprintf(file, id == DRIVER ? "%s\n" : "%s %d\n", what, id);
    fclose(file);
}

/* Waits for up to 60 s while the `hang` key names this call or "all". Returns the code in `fail_<call>`. */
static int misbehave(const char *kind, int id, const char *call) {
    char value[VALUE];
    int waited = 0;
    for (; waited < 1200 && (!strcmp(text(kind, id, "hang", value), call) || !strcmp(value, "all")); waited++) {
        hanging += id != DRIVER;
        usleep(50000);
        hanging -= id != DRIVER;
    }
    snprintf(value, sizeof value, "fail_%s", call);
    return waited == 1200 ? TIMED_OUT : (int)number(kind, id, value);
}

static int logic_id_of(int card, int device) {
    if (initializing) record("overlap", DRIVER);
    for (int logic = 0; logic < listed_count; logic++)
        if (listed[logic].card == card && listed[logic].device == device) return logic;
    return BAD_ARGUMENT;
}

/* The physical ID of the chip that a call addresses, or the call's error. */
static int enter(const char *call, int card, int device) {
    int logic = logic_id_of(card, device);
    if (logic < 0) return logic;
    int chip = listed[logic].physical, code = misbehave("chip", chip, call);
    return code ? code : chip;
}

int dcmi_init(void) {
    if (initializing++ || hanging) record("overlap", DRIVER);
    record("init", DRIVER);
    listed_count = card_count = 0;
    int code = misbehave("driver", DRIVER, "init");
    for (int chip = 0; chip < MAX_CHIPS && !code; chip++) {
        if (!exists("chip", chip)) continue;
        int card = number("chip", chip, "card");
        if (number("chip", chip, "down")) {
            if (number("chip", chip, "hbm_mib")) cards[card_count++] = -1; /* a 310P is simply absent */
            continue;
        }
        if (!card_count || cards[card_count - 1] != card) cards[card_count++] = card;
        listed[listed_count].physical = chip;
        listed[listed_count].card = card;
        listed[listed_count++].device = number("chip", chip, "device");
    }
    usleep(1000 * number("driver", DRIVER, "init_ms"));
    initializing--;
    return code ? code : listed_count && securec_version() ? 0 : INTERNAL;
}

int dcmi_get_card_list(int *count, int *list, int length) {
    if (length < card_count) return BAD_ARGUMENT;
    memcpy(list, cards, sizeof(int) * (*count = card_count));
    return 0;
}

int dcmi_get_device_num_in_card(int card, int *count) {
    *count = 0;
    for (int logic = 0; logic < listed_count; logic++) *count += listed[logic].card == card;
    return *count ? 0 : BAD_ARGUMENT;
}

int dcmi_get_device_logic_id(int *logic, int card, int device) {
    return (*logic = logic_id_of(card, device)) < 0 ? BAD_ARGUMENT : 0;
}

/* Asks "the kernel", not the snapshot. */
int dcmi_get_device_phyid_from_logicid(unsigned logic, unsigned *physical) {
    if (initializing) record("overlap", DRIVER);
    unsigned last = number("board", DRIVER, "last_chip");
    for (*physical = 0; *physical <= last; ++*physical)
        if (exists("chip", *physical) && !number("chip", *physical, "down") && !logic--) return 0;
    return NO_DEVICE;
}

static int fill_chip_info(int chip, char *info) {
    char name[VALUE];
    strcpy(info, "Ascend");
    snprintf(info + 32, 32, "%.31s", text("chip", chip, "name", name));
    strcpy(info + 64, "V1");
    return 0;
}

int dcmi_get_device_chip_info(int card, int device, char *info) {
    FIND_CHIP("chip_info");
    return fill_chip_info(chip, memset(info, 0, 100));
}

int dcmi_get_device_chip_info_v2(int card, int device, char *info) {
    FIND_CHIP("chip_info_v2");
    return fill_chip_info(chip, memset(info, 0, 132));
}

int dcmi_get_device_die_v2(int card, int device, int kind, unsigned *words) {
    char uuid[VALUE];
    FIND_CHIP("die");
    if (kind != 1) return UNSUPPORTED;
    sscanf(text("chip", chip, "uuid", uuid), "%x-%x-%x-%x-%x", words, words + 1, words + 2, words + 3, words + 4);
    return 0;
}

int dcmi_get_product_type(int card, int device, char *buffer, int length) {
    char product[VALUE];
    FIND_CHIP("product");
    if (length < 32) return BAD_ARGUMENT;
    return snprintf(buffer, length, "%s", text("chip", chip, "product", product)) ? 0 : UNSUPPORTED;
}

int dcmi_get_device_health(int card, int device, unsigned *health) {
    *health = 4;
    FIND_CHIP("health");
    *health = number("chip", chip, "health");
    return 0;
}

int dcmi_get_device_errorcode_v2(int card, int device, int *count, unsigned *codes, unsigned length) {
    char value[VALUE], *next = value;
    FIND_CHIP("errorcode");
    text("chip", chip, "codes", value);
    for (*count = 0; *next && (unsigned)*count < length; ++*count) codes[*count] = strtoul(next, &next, 16);
    return 0;
}

int dcmi_get_device_hbm_info(int card, int device, char *info) {
    FIND_CHIP("hbm");
    if (!number("chip", chip, "hbm_mib")) return UNSUPPORTED;
    memset(info, 0, 32);
    PUT(info, 0, uint64_t, number("chip", chip, "hbm_mib"));
    PUT(info, 16, uint64_t, number("chip", chip, "used_mib"));
    return 0;
}

int dcmi_get_device_memory_info_v3(int card, int device, char *info) {
    FIND_CHIP("ddr");
    long long size = number("chip", chip, "ddr_mib");
    if (!size) return UNSUPPORTED;
    memset(info, 0, 112);
    PUT(info, 0, uint64_t, size);
    PUT(info, 8, uint64_t, size - number("chip", chip, "used_mib"));
    return 0;
}

int dcmi_get_device_utilization_rate(int card, int device, int kind, unsigned *percent) {
    FIND_CHIP("utilization");
    *percent = number("chip", chip, "utilization");
    return kind == 2 ? 0 : UNSUPPORTED;
}

int dcmi_get_device_temperature(int card, int device, int *celsius) {
    FIND_CHIP("temperature");
    *celsius = number("chip", chip, "celsius");
    return 0;
}

int dcmi_get_device_power_info(int card, int device, int *deciwatts) {
    FIND_CHIP("power");
    *deciwatts = number("chip", chip, "deciwatts");
    return number("chip", chip, "hbm_mib") ? 0 : UNSUPPORTED;
}

int dcmi_mcu_get_power_info(int card, int *deciwatts) {
    int device = 0;
    FIND_CHIP("power");
    *deciwatts = number("chip", chip, "deciwatts");
    return number("chip", chip, "hbm_mib") ? UNSUPPORTED : 0;
}

static int has_vnpu(int chip, unsigned id) { return (id - 100) / 16 == (unsigned)chip && exists("vnpu", id); }

static int list_vnpus(int chip, char *total, unsigned size) {
    unsigned count = 0;
    if (size < 360) return BAD_ARGUMENT;
    memset(total, 0xFF, size);
    for (int id = 100 + 16 * chip; id < 116 + 16 * chip; id++)
        if (has_vnpu(chip, id)) PUT(total, 4 + 4 * count++, uint32_t, id);
    PUT(total, 0, uint32_t, count);
    return 0;
}

static int query_vnpu(int chip, char *query, unsigned size) {
    char template[VALUE];
    unsigned id = *(unsigned *)query;
    if (size < 264 || !has_vnpu(chip, id)) return BAD_ARGUMENT;
    memset(query + 8, 0xFF, 256);
    snprintf(query + 8, 16, "%.15s", text("vnpu", id, "template", template));
    PUT(query, 8 + 20, uint32_t, number("vnpu", id, "used"));
    return 0;
}

int dcmi_get_device_info(int card, int device, int command, unsigned sub, void *buffer, unsigned *size) {
    FIND_CHIP(command == SHARE ? "share" : "vnpu");
    if (command == VNPU && sub <= 1) return (sub ? list_vnpus : query_vnpu)(chip, buffer, *size);
    if (command != SHARE || sub || *size != 4) return BAD_ARGUMENT;
    PUT(buffer, 0, int32_t, exists("share", chip));
    return 0;
}

int dcmi_set_device_info(int card, int device, int command, unsigned sub, const int *flag, unsigned size) {
    char path[PATH];
    FIND_CHIP("share");
    if (command != SHARE || sub || size != 4) return BAD_ARGUMENT;
    if (*flag == exists("share", chip)) return 0;
    if (number("chip", chip, "busy")) return BUSY;
    record("share", chip);
    path_of(path, "share", chip);
    FILE *file = *flag ? fopen(path, "we") : NULL;
    return (file ? fclose(file) : unlink(path)) ? INTERNAL : 0;
}

int dcmi_set_destroy_vdevice(int card, int device, unsigned id) {
    char path[PATH];
    FIND_CHIP("destroy");
    record("destroy", id); /* also when refused: a test must see the attempt */
    if (!has_vnpu(chip, id)) return NO_DEVICE;
    if (number("vnpu", id, "used") == 1) return BAD_ARGUMENT;
    return unlink(path_of(path, "vnpu", id)) ? INTERNAL : 0;
}
