/* A simulated libdcmi.so. Its state is a directory of text files, read on every call, so it can change at any time.
 *
 *   driver        settings of the driver as a whole
 *   chip<N>       the chip with physical ID N
 *   share<N>      exists while that chip has device-share on
 *   vnpu<ID>      a vNPU
 *   log           what each process made the driver do, and any call that overlapped an init
 *   mcu           the messages that health queries sent to a 950's MCU
 *   calls         how often each call was made: a table of struct counter, which all processes map
 *
 * Like the real library, it reads the kernel's ID table when it is loaded, for which it needs /dev/davinci_manager,
 * and the cards at each init. A health call reads one file once, since the daemon's idle CPU is measured through it.
 * Each file has "key value" lines; driver.py lists the keys. Structs are filled by their offsets in the vendor's
 * header, so that this file shares no mistake with the daemon's declarations.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { MAX_CHIPS = 256, VALUE = 256, PATH = 1024, VNPU = 52, SHARE = 0x8001, DRIVER = -1, EVERY_VNPU = 65535 };
enum { BAD_ARGUMENT = -8001, INTERNAL = -8005, TIMED_OUT = -8006, NO_DEVICE = -8008, SEND_FAILED = -8010 };
enum { BUSY = -8013, UNSUPPORTED = -8255 };
enum { VIRTUAL_DIE = 1, D_DIE = 2, AI_CORE = 2, CRITICAL = 3, UNKNOWN = 4, DEAD_CHIP_INIT_MS = 3000 };

#define PUT(buffer, offset, type, value) memcpy((char *)(buffer) + (offset), &(type){(type)(value)}, sizeof(type))
/* Each declares `chip`, the physical ID that the call addresses, and its `state`; or returns the call's error. */
#define FIND_CHIP(call)                          \
    State state;                                 \
    int chip = enter(call, card, device, state); \
    if (chip < 0) return chip
#define FIND_950(call)                           \
    State state;                                 \
    int chip = enter_950(call, logic, state);    \
    if (chip < 0) return chip
/* Returns the error of a call that addresses no chip. */
#define ENTER_DRIVER(call, for_950)              \
    int code = enter_driver(call, for_950);      \
    if (code) return code

typedef char State[4096]; /* the content of a state file, after a newline */
struct counter { char call[24]; _Atomic uint64_t count; };

int securec_version(void); /* from libc_sec.so: the real library too needs a second directory, and has no RPATH */

static int id_table[MAX_CHIPS], id_count, is_950;             /* as of loading: physical IDs by logic ID */
static struct { int logic, card, device; } listed[MAX_CHIPS]; /* as of the last init */
static int listed_count, cards[MAX_CHIPS], card_count, init_count;
static atomic_int initializing, hanging;
static struct counter *counters;
static size_t counter_count;

/* --- State files --- */

static const char *path_of(char *path, const char *kind, int id) {
    const char *directory = getenv("SIMULATED_DCMI");
    /* The default is the one writable host directory that every manifest of the plugin mounts. */
    directory = directory ? directory : "/var/lib/kubelet/device-plugins/simulated-dcmi";
    snprintf(path, PATH, id == DRIVER ? "%s/%s" : "%s/%s%d", directory, kind, id);
    return path;
}

static int exists(const char *kind, int id) {
    char path[PATH];
    return access(path_of(path, kind, id), F_OK) == 0;
}

static char *load(const char *kind, int id, State state) {
    char path[PATH];
    int file = open(path_of(path, kind, id), O_RDONLY | O_CLOEXEC);
    ssize_t size = file < 0 ? 0 : read(file, state + 1, sizeof(State) - 2);
    if (file >= 0) close(file);
    state[0] = '\n';
    state[size < 0 ? 1 : size + 1] = 0;
    return state;
}

static char *text(const char *state, const char *key, char *value) {
    char start[VALUE];
    int length = snprintf(start, sizeof start, "\n%s ", key);
    const char *line = strstr(state, start);
    value[0] = 0;
    if (line) sscanf(line + length, "%255[^\n]", value);
    return value;
}

static long long number(const char *state, const char *key) {
    char value[VALUE];
    return strtoll(text(state, key, value), NULL, 0);
}

static long long load_number(const char *kind, int id, const char *key) {
    State state;
    return number(load(kind, id, state), key);
}

static int is_named(int chip, const char *prefix) {
    State state;
    char name[VALUE];
    return !strncmp(text(load("chip", chip, state), "name", name), prefix, strlen(prefix));
}

static void append(const char *log, const char *what, int id) {
    char path[PATH];
    FILE *file = fopen(path_of(path, log, DRIVER), "ae");
    if (!file) return;
    fprintf(file, id == DRIVER ? "%d %s\n" : "%d %s %d\n", getpid(), what, id);
    fclose(file);
}

static void record(const char *what, int id) { append("log", what, id); }

/* --- Entering a call --- */

static void sleep_ms(long long milliseconds) {
    struct timespec left = {milliseconds / 1000, milliseconds % 1000 * 1000000};
    while (milliseconds && nanosleep(&left, &left) && errno == EINTR) continue;
}

static void count_call(const char *call) {
    for (size_t index = 0; index < counter_count; index++)
        if (!strcmp(counters[index].call, call)) counters[index].count++;
}

static int is_listed(const char *state, const char *key, const char *call) {
    char calls[VALUE], *rest;
    for (char *word = strtok_r(text(state, key, calls), " ", &rest); word; word = strtok_r(NULL, " ", &rest))
        if (!strcmp(word, call) || !strcmp(word, "all")) return 1;
    return 0;
}

static long long number_for_call(const char *state, const char *prefix, const char *call) {
    char key[VALUE / 2];
    snprintf(key, sizeof key, "%s_%s", prefix, call);
    return number(state, key);
}

/* Ends the process as a wrong struct or signature would, but leaves no core file. */
static void crash_if_listed(const char *state, const char *call) {
    int aborts = is_listed(state, "abort", call);
    if (!aborts && !is_listed(state, "segfault", call)) return;
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    if (aborts) abort();
    *(volatile char *)mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) = 0;
}

/* Loads the state. Waits for up to 60 s while `hang` names this call, then for `slow_<call>`. Then it crashes if
 * `abort` or `segfault` names the call, or returns `fail_<call>`. */
static int misbehave(const char *kind, int id, const char *call, State state) {
    count_call(call);
    for (int waited = 0; is_listed(load(kind, id, state), "hang", call); waited++) {
        if (waited == 1200) return TIMED_OUT;
        hanging += id != DRIVER;
        sleep_ms(50);
        hanging -= id != DRIVER;
    }
    sleep_ms(number_for_call(state, "slow", call));
    crash_if_listed(state, call);
    return number_for_call(state, "fail", call);
}

static int enter_driver(const char *call, int for_950) {
    State state;
    if (initializing) record("overlap", DRIVER);
    return for_950 == is_950 ? misbehave("driver", DRIVER, call, state) : UNSUPPORTED;
}

static int enter_chip(const char *call, int chip, State state) {
    int code = misbehave("chip", chip, call, state);
    if (!code && number(state, "dead") && strcmp(call, "health")) code = SEND_FAILED;
    return code ? code : chip;
}

static int logic_id_of(int card, int device) {
    for (int index = 0; index < listed_count; index++)
        if (listed[index].card == card && listed[index].device == device) return listed[index].logic;
    return BAD_ARGUMENT;
}

static int enter(const char *call, int card, int device, State state) {
    if (initializing) record("overlap", DRIVER);
    if (is_950) return UNSUPPORTED;
    int logic = logic_id_of(card, device);
    return logic < 0 ? logic : enter_chip(call, id_table[logic], state);
}

static int index_of_950(int logic) {
    for (int index = 0; index < listed_count; index++)
        if (listed[index].logic == logic) return index;
    return BAD_ARGUMENT;
}

static int enter_950(const char *call, int logic, State state) {
    if (initializing) record("overlap", DRIVER);
    if (!is_950) return UNSUPPORTED;
    return index_of_950(logic) < 0 ? BAD_ARGUMENT : enter_chip(call, id_table[logic], state);
}

/* --- Loading and init --- */

/* Nothing is counted where the state directory is mounted read-only. */
static void map_counters(void) {
    char path[PATH];
    int file = open(path_of(path, "calls", DRIVER), O_RDWR | O_CLOEXEC);
    if (file < 0) return;
    size_t size = lseek(file, 0, SEEK_END);
    counters = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    counter_count = counters == MAP_FAILED ? 0 : size / sizeof *counters;
    close(file);
}

static int has_manager(void) {
    const char *path = getenv("SIMULATED_MANAGER");
    return access(path ? path : "/dev/davinci_manager", F_OK) == 0;
}

__attribute__((constructor)) static void read_id_table(void) {
    State state;
    map_counters();
    misbehave("driver", DRIVER, "load", state);
    sleep_ms(number(state, "load_ms"));
    for (int chip = 0; chip < MAX_CHIPS; chip++) {
        if (!exists("chip", chip)) continue;
        is_950 = is_named(chip, "Ascend950");
        if (has_manager() && !load_number("chip", chip, "absent")) id_table[id_count++] = chip;
    }
}

static int is_down(int chip) { return load_number("chip", chip, "down") || load_number("chip", chip, "absent"); }

static void list_chip(int chip, int logic) {
    int card = load_number("chip", chip, "card");
    if (!card_count || cards[card_count - 1] != card) cards[card_count++] = card;
    listed[listed_count].logic = logic;
    listed[listed_count].card = card;
    listed[listed_count++].device = load_number("chip", chip, "device");
}

/* A 910C module has the dies 2n and 2n + 1. Unless single dies are allowed, one that is down takes the other along. */
static void list_die(int chip, int logic) {
    int other_is_down = is_down(chip ^ 1);
    int module_is_down = load_number("driver", DRIVER, "single_die") ? is_down(chip) && other_is_down
                                                                     : is_down(chip) || other_is_down;
    if (!module_is_down)
        list_chip(chip, is_down(chip) ? 0 : logic); /* the real library never fills in that die's logic ID */
    else if (!logic || id_table[logic - 1] != (chip ^ 1))
        cards[card_count++] = -1;
}

static int compare(const void *left, const void *right) { return *(const int *)left - *(const int *)right; }

/* Cards go by their IDs, so each -1 comes first. A card's chips go by logic ID, so a die that is down comes first. */
static void sort_lists(void) {
    qsort(cards, card_count, sizeof *cards, compare);
    for (int index = 1; index < listed_count; index++) {
        if (listed[index].card != listed[index - 1].card || listed[index].logic) continue;
        listed[index].logic = listed[index - 1].logic;
        listed[index - 1].logic = 0;
    }
}

/* Returns how many milliseconds the chips without a heartbeat add to this init. */
static long long list_chips(void) {
    long long delay_ms = 0;
    for (int logic = 0; logic < id_count; logic++) {
        int chip = id_table[logic];
        if (is_named(chip, "Ascend910"))
            list_die(chip, logic);
        else if (!is_down(chip))
            list_chip(chip, logic);
        else if (is_named(chip, "910")) /* a 310 or 950 leaves no trace */
            cards[card_count++] = -1;
        if (load_number("chip", chip, "dead")) delay_ms += DEAD_CHIP_INIT_MS;
    }
    sort_lists();
    return delay_ms;
}

static int init(int for_950) {
    State state;
    if (for_950 != is_950) return UNSUPPORTED;
    if (initializing++ || hanging) record("overlap", DRIVER);
    record(init_count++ ? "init again" : "init", DRIVER);
    listed_count = card_count = 0;
    int code = misbehave("driver", DRIVER, "init", state);
    long long delay_ms = code ? 0 : list_chips();
    sleep_ms(delay_ms + number(state, "init_ms"));
    initializing--;
    return code ? code : listed_count && securec_version() ? 0 : INTERNAL;
}

/* --- What both interfaces answer --- */

static int read_physical_id(unsigned logic, unsigned *physical) {
    if (logic >= (unsigned)id_count) return NO_DEVICE;
    *physical = id_table[logic];
    return 0;
}

static int read_version(char *buffer, unsigned length) {
    State state;
    char version[VALUE];
    if (length < 16) return BAD_ARGUMENT;
    snprintf(buffer, length, "%s", *text(load("driver", DRIVER, state), "version", version) ? version : "25.5.1");
    return 0;
}

static int read_chip_info(const char *state, char *info, size_t size) {
    char name[VALUE];
    memset(info, 0, size);
    strcpy(info, "Ascend");
    snprintf(info + 32, 32, "%.31s", text(state, "name", name));
    strcpy(info + 64, "V1");
    return 0;
}

static int read_die_id(const char *state, unsigned *words) {
    char value[VALUE];
    const char *uuid = text(state, "uuid", value);
    if (!strncmp(uuid, "DDIE-", 5)) uuid += 5;
    sscanf(uuid, "%x-%x-%x-%x-%x", words, words + 1, words + 2, words + 3, words + 4);
    return 0;
}

static int read_pcie_info(const char *state, char *info) {
    char address[VALUE];
    unsigned parts[4]; /* domain, bus, device, function */
    if (sscanf(text(state, "pcie", address), "%x:%x:%x.%x", parts, parts + 1, parts + 2, parts + 3) != 4)
        return UNSUPPORTED;
    memset(info, 0, 64);
    PUT(info, 0, uint32_t, 0x19E5);
    memcpy(info + 16, parts, sizeof parts);
    return 0;
}

static int read_health(const char *state, unsigned *health) {
    *health = number(state, "dead") ? CRITICAL : number(state, "health");
    return 0;
}

static int read_fault_codes(const char *state, int *count, unsigned *codes, unsigned length) {
    char value[VALUE], *next = value;
    text(state, "codes", value);
    for (*count = 0; *next && (unsigned)*count < length; ++*count) codes[*count] = strtoul(next, &next, 16);
    return 0;
}

static int read_hbm_info(const char *state, char *info) {
    if (!number(state, "hbm_mib")) return UNSUPPORTED;
    memset(info, 0, 32);
    PUT(info, 0, uint64_t, number(state, "hbm_mib"));
    PUT(info, 16, uint64_t, number(state, "used_mib"));
    return 0;
}

static int read_utilization(const char *state, int kind, unsigned *percent) {
    *percent = number(state, "utilization");
    return kind == AI_CORE ? 0 : UNSUPPORTED;
}

/* --- The classic interface --- */

int dcmi_init(void) { return init(0); }

int dcmi_get_driver_version(char *buffer, unsigned length) {
    ENTER_DRIVER("version", 0);
    return read_version(buffer, length);
}

int dcmi_get_card_list(int *count, int *list, int length) {
    ENTER_DRIVER("list", 0);
    if (length < card_count) return BAD_ARGUMENT;
    memcpy(list, cards, sizeof(int) * (*count = card_count));
    return 0;
}

/* Its older name, which Ascend Docker Runtime calls. */
int dcmi_get_card_num_list(int *count, int *list, int length) { return dcmi_get_card_list(count, list, length); }

int dcmi_get_device_num_in_card(int card, int *count) {
    ENTER_DRIVER("chip_count", 0);
    *count = 0;
    for (int index = 0; index < listed_count; index++) *count += listed[index].card == card;
    return *count ? 0 : BAD_ARGUMENT;
}

int dcmi_get_device_logic_id(int *logic, int card, int device) {
    ENTER_DRIVER("logic_id", 0);
    return (*logic = logic_id_of(card, device)) < 0 ? BAD_ARGUMENT : 0;
}

int dcmi_get_device_phyid_from_logicid(unsigned logic, unsigned *physical) {
    ENTER_DRIVER("physical_id", 0);
    return read_physical_id(logic, physical);
}

int dcmi_get_multi_die_policy(unsigned *policy) {
    ENTER_DRIVER("die_policy", 0);
    if (!id_count || !is_named(id_table[0], "Ascend910")) return UNSUPPORTED;
    *policy = load_number("driver", DRIVER, "single_die");
    return 0;
}

int dcmi_get_device_chip_info(int card, int device, char *info) {
    FIND_CHIP("chip_info");
    return read_chip_info(state, info, 100);
}

int dcmi_get_device_chip_info_v2(int card, int device, char *info) {
    FIND_CHIP("chip_info_v2");
    return read_chip_info(state, info, 132);
}

int dcmi_get_device_die_v2(int card, int device, int kind, unsigned *words) {
    FIND_CHIP("die");
    return kind == VIRTUAL_DIE ? read_die_id(state, words) : UNSUPPORTED;
}

int dcmi_get_device_pcie_info_v2(int card, int device, char *info) {
    FIND_CHIP("pcie");
    return read_pcie_info(state, info);
}

int dcmi_get_product_type(int card, int device, char *buffer, int length) {
    char product[VALUE];
    FIND_CHIP("product");
    if (length < 32) return BAD_ARGUMENT;
    return snprintf(buffer, length, "%s", text(state, "product", product)) ? 0 : UNSUPPORTED;
}

int dcmi_get_device_health(int card, int device, unsigned *health) {
    *health = UNKNOWN;
    FIND_CHIP("health");
    return read_health(state, health);
}

int dcmi_get_device_errorcode_v2(int card, int device, int *count, unsigned *codes, unsigned length) {
    State state;
    int chip = enter("errorcode", card, device, state);
    if (chip == BAD_ARGUMENT || chip == UNSUPPORTED) return chip;
    return chip < 0 ? INTERNAL : read_fault_codes(state, count, codes, length);
}

int dcmi_get_device_hbm_info(int card, int device, char *info) {
    FIND_CHIP("hbm");
    return read_hbm_info(state, info);
}

int dcmi_get_device_memory_info_v3(int card, int device, char *info) {
    FIND_CHIP("ddr");
    long long size = number(state, "ddr_mib");
    if (!size) return UNSUPPORTED;
    memset(info, 0, 112);
    PUT(info, 0, uint64_t, size);
    PUT(info, 8, uint64_t, size - number(state, "used_mib"));
    return 0;
}

int dcmi_get_device_utilization_rate(int card, int device, int kind, unsigned *percent) {
    FIND_CHIP("utilization");
    return read_utilization(state, kind, percent);
}

int dcmi_get_device_temperature(int card, int device, int *celsius) {
    FIND_CHIP("temperature");
    *celsius = number(state, "celsius");
    return 0;
}

int dcmi_get_device_power_info(int card, int device, int *deciwatts) {
    FIND_CHIP("power");
    *deciwatts = number(state, "deciwatts");
    return number(state, "hbm_mib") ? 0 : UNSUPPORTED;
}

int dcmi_mcu_get_power_info(int card, int *deciwatts) {
    int device = 0;
    FIND_CHIP("power");
    *deciwatts = number(state, "deciwatts");
    return number(state, "hbm_mib") ? UNSUPPORTED : 0;
}

/* --- vNPUs and device-share --- */

static int has_vnpu(int chip, unsigned id) { return exists("vnpu", id) && load_number("vnpu", id, "chip") == chip; }

static int list_vnpus(int chip, char *total, unsigned size) {
    unsigned count = 0;
    if (size < 360) return BAD_ARGUMENT;
    memset(total, 0xFF, size);
    for (int id = 100 + 16 * chip; id < 116 + 16 * chip; id++)
        if (has_vnpu(chip, id)) PUT(total, 4 + 4 * count++, uint32_t, id);
    if (has_vnpu(chip, EVERY_VNPU)) PUT(total, 4 + 4 * count++, uint32_t, EVERY_VNPU);
    PUT(total, 0, uint32_t, count);
    return 0;
}

static int query_vnpu(int chip, char *query, unsigned size) {
    State state;
    char template[VALUE];
    unsigned id = *(unsigned *)query;
    if (size < 264 || !has_vnpu(chip, id)) return BAD_ARGUMENT;
    memset(query + 8, 0xFF, 256);
    snprintf(query + 8, 16, "%.15s", text(load("vnpu", id, state), "template", template));
    PUT(query, 8 + 20, uint32_t, number(state, "used"));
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
    if (number(state, "busy")) return BUSY;
    record("share", chip);
    path_of(path, "share", chip);
    FILE *file = *flag ? fopen(path, "we") : NULL;
    return (file ? fclose(file) : unlink(path)) ? INTERNAL : 0;
}

static int destroy_vnpu(int chip, unsigned id) {
    char path[PATH];
    if (!has_vnpu(chip, id)) return NO_DEVICE;
    if (load_number("vnpu", id, "used") == 1) return BAD_ARGUMENT;
    return unlink(path_of(path, "vnpu", id)) ? INTERNAL : 0;
}

int dcmi_set_destroy_vdevice(int card, int device, unsigned id) {
    FIND_CHIP("destroy");
    record("destroy", id); /* also when refused: a test must see the attempt */
    if (id != EVERY_VNPU) return destroy_vnpu(chip, id);
    for (int other = 100 + 16 * chip; other < 116 + 16 * chip; other++) destroy_vnpu(chip, other);
    destroy_vnpu(chip, EVERY_VNPU);
    return 0;
}

/* --- The Ascend 950's interface --- */

int dcmiv2_init(void) { return init(1); }

int dcmiv2_get_driver_version(char *buffer, unsigned length) {
    ENTER_DRIVER("version", 1);
    return read_version(buffer, length);
}

int dcmiv2_get_device_list(int *list, int *count, int length) {
    ENTER_DRIVER("list", 1);
    if (length < listed_count) return BAD_ARGUMENT;
    for (*count = 0; *count < listed_count; ++*count) list[*count] = listed[*count].logic;
    return 0;
}

int dcmiv2_get_chip_phy_id_by_dev_id(unsigned logic, unsigned *physical) {
    ENTER_DRIVER("physical_id", 1);
    return read_physical_id(logic, physical);
}

int dcmiv2_get_slot_id_and_chip_id_by_dev_id(int logic, unsigned *slot, unsigned *chip_in_slot) {
    ENTER_DRIVER("slot", 1);
    int index = index_of_950(logic);
    if (index < 0) return index;
    *slot = listed[index].card;
    *chip_in_slot = listed[index].device;
    return 0;
}

int dcmiv2_get_device_chip_info(int logic, char *info) {
    FIND_950("chip_info");
    return read_chip_info(state, info, 132);
}

int dcmiv2_get_device_die_id(int logic, int kind, unsigned *words) {
    FIND_950("die");
    return kind == D_DIE ? read_die_id(state, words) : UNSUPPORTED;
}

int dcmiv2_get_device_pcie_info(int logic, char *info) {
    FIND_950("pcie");
    return read_pcie_info(state, info);
}

int dcmiv2_get_device_health(int logic, unsigned *health) {
    *health = UNKNOWN;
    FIND_950("health");
    append("mcu", "health", chip);
    return read_health(state, health);
}

int dcmiv2_get_device_error_code_list(int logic, int *count, unsigned *codes, unsigned length) {
    FIND_950("errorcode");
    return read_fault_codes(state, count, codes, length);
}

int dcmiv2_get_device_hbm_info(int logic, char *info) {
    FIND_950("hbm");
    return read_hbm_info(state, info);
}

int dcmiv2_get_device_utilization_rate(int logic, int kind, unsigned *percent) {
    FIND_950("utilization");
    return read_utilization(state, kind, percent);
}

int dcmiv2_get_device_temperature(int logic, int *celsius) {
    FIND_950("temperature");
    *celsius = number(state, "celsius");
    return 0;
}

int dcmiv2_get_device_power_info(int logic, int *deciwatts) {
    FIND_950("power");
    *deciwatts = number(state, "deciwatts");
    return 0;
}
