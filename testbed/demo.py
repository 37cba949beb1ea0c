"""`make demo`: the unmodified daemon on a simulated node."""

from __future__ import annotations

import sys

from testbed.driver import PRESETS
from testbed.kubelet import AdmissionError
from testbed.process import SCRIPT, until
from testbed.rig import Rig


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
            print(f"   {name}/c{number}  " + " ".join(f"{key}={value}" for key, value in sorted(env.items())))
    try:
        rig.admit(rig.assign("stray", rig.ask(3), lock=False, assigned=False))
    except AdmissionError as error:
        print(f"   refused: {error}")


def main() -> int:
    print("The hardware is SIMULATED (two Atlas 300I Duo cards), as are kubelet and API server. The daemon is real.")
    with Rig(PRESETS["310P Duo"]) as rig:
        rig.command = SCRIPT
        daemon = rig.start_plugin()
        print("\n1. The plugin finds the chips and offers them")
        show_offer(rig)
        print("\n2. Each container gets what the scheduler booked for it")
        show_pods(rig)
        print("\n3. Chip 3 fails, and is fenced")
        rig.driver.set(3, health=2, codes="80E01801")
        until(lambda: rig.offer(3) == ({"Unhealthy"}, False, 0))
        show_offer(rig)
        print("\n4. It recovers, and is offered again")
        rig.driver.set(3, health=0, codes="")
        until(lambda: rig.offer(3) == ({"Healthy"}, True, 7))
        show_offer(rig)
        code = daemon.stop()
        print(f"\n5. The daemon exits {code} on SIGTERM. Its log:")
        print(*(f"   {line.replace(f'{rig.folder}/', '')}" for line in daemon.log().splitlines()), sep="\n")
    return code


if __name__ == "__main__":
    sys.exit(main())
