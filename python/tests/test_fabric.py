"""What a test can do with its fabric, in both isolations."""

import subprocess

import pytest

from fakeverbs import Fabric, FabricError

pytestmark = pytest.mark.fabric("roce-pair")
ISOLATIONS = [pytest.param(name, marks=pytest.mark.fabric(isolation=name)) for name in ["mount", "preload"]]
PINGPONG = ["ibv_rc_pingpong", "-g", "3", "-n", "10"]


@pytest.mark.parametrize("isolation", ISOLATIONS)
def test_a_client_reaches_a_background_server(fabric: Fabric, isolation: str) -> None:
    server = fabric.start("node1", PINGPONG)
    fabric.wait_for_listener(server, 18515)
    assert "10 iters" in fabric.run("node2", [*PINGPONG, "node1"], check=True).stdout
    server.wait(check=True)
    assert fabric.port("node1/fake0/1")["rx_bytes"] == 10 * 4096
    assert fabric.status()["isolation"] == isolation


@pytest.mark.parametrize("isolation", ISOLATIONS)
def test_a_killed_server_no_longer_listens(fabric: Fabric, isolation: str) -> None:
    server = fabric.start("node2", ["rping", "-s"])
    fabric.wait_for_listener(server, 7174)
    assert server.returncode is None
    server.kill()
    assert server.wait().returncode == 137
    fabric.wait_until(lambda: not fabric.status()["nodes"][1]["listeners"])


def test_a_fault_is_in_effect_on_return(fabric: Fabric) -> None:
    fabric.fault("link-down node2")
    assert "PORT_DOWN" in fabric.run("node2", ["ibv_devinfo"]).stdout
    assert "PORT_ACTIVE" in fabric.run("node1", ["ibv_devinfo"]).stdout


def test_arguments_input_and_variables_arrive_as_they_are(fabric: Fabric) -> None:
    script = 'printf "%s|%s|%s|" "$1" "$WORD" "$PWD"; cat; printf "\\377" >&2; exit 3'
    result = fabric.run("node1", ["sh", "-c", script, "sh", "-n $(x) 'é"], input="in", env={"WORD": "a b"}, cwd="/")
    assert (result.returncode, result.stdout, result.stderr) == (3, "-n $(x) 'é|a b|/|in", "\ufffd")


def test_scripts_on_a_node_find_the_command(fabric: Fabric) -> None:
    assert fabric.run("node1", ["sh", "-c", "fakeverbs exec node2 -- hostname"]).stdout == "node2\n"


@pytest.mark.fabric(seed=7, trace=True)
def test_markers_add_up(fabric: Fabric) -> None:
    assert "Ethernet" in fabric.run("node1", ["ibv_devinfo"]).stdout
    assert fabric.seed == 7
    assert fabric.trace is not None
    assert '"open_device"' in fabric.trace.read_text()


def test_mistakes_name_their_cause(fabric: Fabric) -> None:
    with pytest.raises(FabricError, match="no node 'node3'; the nodes are node1, node2"):
        fabric.run("node3", ["true"])
    with pytest.raises(FabricError, match="link-down"):
        fabric.fault("link-dwon node1")
    with pytest.raises(FabricError, match="the ports are node1/fake0/1, node2/fake0/1"):
        fabric.port("node1")
    with pytest.raises(TypeError, match="as a list"):
        fabric.run("node1", "ibv_devinfo -v")
    with pytest.raises(subprocess.CalledProcessError):
        fabric.run("node1", ["false"], check=True)
    with pytest.raises(FabricError, match="ended with status 1 before it listened"):
        fabric.wait_for_listener(fabric.start("node1", ["false"]), 7174)
    with pytest.raises(FabricError, match="still false"):
        fabric.wait_until(lambda: False, timeout=0)
