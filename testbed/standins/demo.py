"""`make demo`: the unmodified plugin on simulated nodes, in both modes."""

from __future__ import annotations

import sys

from testbed.standins.driver import PRESETS
from testbed.standins.kubelet import AdmissionError
from testbed.standins.process import SCRIPT, until
from testbed.standins.rig import Rig
from testbed.standins.scheduler import Ask


def format_env(env: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in sorted(env.items()))


def show_offer(rig: Rig) -> None:
    for physical_id in rig.driver.chips:
        kubelet, health, count = rig.offer(physical_id)
        views = f"kubelet: {', '.join(kubelet):9}  scheduler: health={str(health).lower()} count={count}"
        print(f"   chip {physical_id}  {rig.driver.uuid(physical_id)}  {views}")


def show_pods(rig: Rig) -> None:
    pods = {
        "train": [rig.ask(6, 7)],
        "serve": [rig.ask(2, template="vir02"), rig.ask(2, template="vir01")],
    }
    for name, asks in pods.items():
        for number, env in enumerate(rig.run_pod(name, *asks)):
            print(f"   {name}/c{number}  {format_env(env)}")
    try:
        rig.admit(rig.assign("stray", rig.ask(3), lock=False, assigned=False))
    except AdmissionError as error:
        print(f"   refused: {error}")


def show_scheduler_mode() -> int:
    print("\nWith HAMi or Volcano, on two Atlas 300I Duo cards")
    with Rig(PRESETS["310P Duo"]) as rig:
        rig.command = SCRIPT
        plugin = rig.start_plugin()
        print("\n1. The plugin finds the chips and offers them; count is how many containers may share one")
        show_offer(rig)
        print("\n2. Each container gets what the scheduler assigned to it")
        show_pods(rig)
        print("\n3. Chip 3 fails, and is reported as unhealthy")
        rig.driver.set(3, health=2, codes="80E01801")
        until(lambda: rig.offer(3) == ({"Unhealthy"}, False, 0))
        show_offer(rig)
        print("\n4. It recovers, and is offered again")
        rig.driver.set(3, health=0, codes="")
        until(lambda: rig.offer(3) == ({"Healthy"}, True, 7))
        show_offer(rig)
        code = plugin.stop()
        print(f"\n5. The plugin exits {code} on SIGTERM. Its log:")
        for line in plugin.log().splitlines():
            print("   " + line.replace(f"{rig.directory}/", ""))
    return code


def show_standalone_mode() -> int:
    print("\nWith --standalone, on four 910C modules: no config file, no HAMi and no credentials")
    with Rig(PRESETS["910C"][:8]) as rig:
        rig.command = SCRIPT
        del rig.environment["KUBECONFIG"]
        plugin = rig.start_plugin("--standalone")
        print(f"\n6. The plugin offers whole chips as {rig.kubelet.resource}")
        print("   " + " ".join(rig.kubelet.devices))
        print("\n7. Chips 2n and 2n+1 form a module. A pod gets whole modules where its count allows")
        for name, count in {"two": 2, "four": 4, "another": 2}.items():
            (env,) = rig.run_pod(name, Ask(["any chip"] * count))
            print(f"   {name}/c0  {format_env(env)}")
        return plugin.stop()


def main() -> int:
    print("The hardware is SIMULATED, as are the kubelet and the API server. The plugin is real.")
    return show_scheduler_mode() or show_standalone_mode()


if __name__ == "__main__":
    sys.exit(main())
