"""The user's own OpenSSH does the work, as the user has set it up."""

import os
import pty
import select
import shutil
import socket
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
from support.lab import TRAINONCE
from support.needs import missing
from support.waiting import until_dead

import trainonce
from orchestrator.errors import UnreachableError
from orchestrator.sdk.ssh import openssh
from orchestrator.sdk.ssh.entries import read_entries
from orchestrator.sdk.ssh.openssh import SshHost
from orchestrator.sdk.ssh.release import release
from orchestrator.sdk.ssh.remote import Remote
from orchestrator.sdk.ssh.wire import MARK


@pytest.fixture(autouse=True)
def _no_terminal(monkeypatch):
    monkeypatch.setattr(openssh, "_has_a_terminal", lambda: False)


def user_on(name):
    """By a new host object, as each command has."""
    with SshHost(name, name).start(f"echo {MARK} done 5; id -u; echo pad") as process:
        return int(process.wire.receive(60)[1].split()[0])


def lock_the_key(laptop):
    subprocess.run(["ssh-keygen", "-q", "-p", "-a", "1", "-P", "", "-N", "sesame", "-f", laptop.key], check=True)


def test_commands_share_one_connection_which_ends_when_the_cluster_goes(laptop):
    newton = laptop.start("newton")
    assert [user_on("newton") for _ in range(3)] == [newton.uid] * 3
    assert newton.relay.connections == 1
    ends = (each for each in psutil.net_connections("tcp") if each.raddr and each.raddr.port == newton.relay.port)
    masters = [psutil.Process(each.pid) for each in ends if each.pid]
    newton.relay.cut()
    until_dead(masters)
    assert (user_on("newton"), newton.relay.connections) == (newton.uid, 2)


def test_a_jump_host_is_passed_once(laptop):
    newton, leo = laptop.start("newton"), laptop.start("leo")
    laptop.configure("Host leo", "ProxyJump newton")
    assert [user_on("leo"), user_on("leo")] == [leo.uid] * 2
    assert (newton.relay.connections, leo.relay.connections) == (1, 1)


def test_a_passphrase_is_asked_for_once_and_never_where_nobody_can_answer(laptop, monkeypatch):
    newton = laptop.start("newton")
    lock_the_key(laptop)
    with pytest.raises(UnreachableError, match=r"Permission denied.*`trainonce cluster list` in a terminal"):
        user_on("newton")
    (asker := laptop.folder / "ask").write_text('#!/bin/sh\necho "$1" >>"$0.log"; echo sesame\n')
    asker.chmod(0o755)
    monkeypatch.setenv("SSH_ASKPASS", str(asker))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    assert [user_on("newton") for _ in range(3)] == [newton.uid] * 3
    assert (laptop.folder / "ask.log").read_text().count("Enter passphrase") == 1


def test_a_login_on_a_terminal_shows_its_instructions_and_outlasts_the_terminal(laptop, lab):
    (banner := laptop.folder / "banner").write_text("Have your token ready.\n")
    newton = laptop.start("newton", sshd=[f"Banner {banner}"])
    laptop.register()
    lock_the_key(laptop)
    ours, theirs = pty.openpty()
    command, screen = ["setsid", "--ctty", "--wait", *TRAINONCE, "cluster", "list"], b""
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as listing:
        try:
            for awaited in ([b"Enter passphrase", b"newton: Have your token ready."], [release().encode()]):
                while not all(each in screen for each in awaited):
                    assert select.select([ours], [], [], 120)[0], screen
                    screen += os.read(ours, 1 << 16)
                os.write(ours, b"sesame\n")
            assert listing.wait(60) == 0
        finally:
            os.close(ours)
            os.close(theirs)
    assert (user_on("newton"), newton.relay.connections) == (newton.uid, 1)


def test_the_users_own_shared_connection_is_used_and_left_open(laptop, lab, tmp_path_factory):
    newton = laptop.start("newton")
    laptop.configure(f"ControlPath {tmp_path_factory.mktemp('s')}/s", "ControlMaster auto", "ControlPersist 5m")
    subprocess.run(["ssh", "newton", "true"], stdin=subprocess.DEVNULL, check=True)
    laptop.key.unlink()
    assert (user_on("newton"), newton.relay.connections) == (newton.uid, 1)
    laptop.register()
    lab.cli("cluster", "remove", "newton")
    assert subprocess.run(["ssh", "-O", "check", "newton"], capture_output=True).returncode == 0


def test_host_keys_are_checked_as_the_user_has_it(laptop):
    newton, known = laptop.start("newton"), laptop.folder / "known_hosts"
    known.write_text(wrong := f"newton {laptop.key.with_suffix('.pub').read_text()}")
    laptop.configure("StrictHostKeyChecking accept-new")
    with pytest.raises(UnreachableError, match="Host key for newton has changed"):
        user_on("newton")
    assert known.read_text() == wrong
    known.write_text("")
    laptop.configure()
    with pytest.raises(UnreachableError, match="Host key verification failed"):
        user_on("newton")
    assert known.read_text() == ""
    laptop.configure("StrictHostKeyChecking accept-new")
    assert user_on("newton") == newton.uid


def test_what_the_user_has_set_up_for_a_login_opens_no_port_and_runs_nothing(laptop):
    newton = laptop.start("newton")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    forward = f"RemoteForward 127.0.0.1:{port} 127.0.0.1:{newton.relay.port}"
    laptop.configure(forward, "RemoteCommand tmux attach", "RequestTTY force")

    def listens():
        return any(each.status == "LISTEN" and each.laddr.port == port for each in psutil.net_connections("tcp"))

    assert (user_on("newton"), listens()) == (newton.uid, False)
    login = ["ssh", "-T", "-o", "RemoteCommand=echo in; cat", "newton"]
    with subprocess.Popen(login, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as plain:
        assert (plain.stdout.readline(), listens()) == (b"in\n", True)


def test_banners_and_noisy_start_up_files_do_no_harm(laptop, lab):
    (banner := laptop.folder / "banner").write_text(f"Welcome\n{MARK} hello 2\n{{}}\n")
    newton = laptop.start("newton", sshd=[f"Banner {banner}"])
    chatter = "(while printf 'no line end'; do sleep 0.001; done 2>/dev/null &)"
    newton.write(".bashrc", f"set -x; printf '\\377\\0quota'; read -r answer; exec 2>&1; {chatter}\n")
    newton.write(".bash_profile", "set -x; echo News of the day; cat >/dev/null; echo '{'\n")
    laptop.register()
    assert lab.json("cluster", "list")[0]["release"] == release()
    with closing(Remote(read_entries(lab.home)["newton"])) as remote:
        lines = []
        remote.call(None, "run", ["x" * 120_000], lambda line, *_: lines.append(line))
    assert f"'{'x' * 120_000}'" in "".join(lines)


def test_a_start_up_file_that_never_ends_is_named(laptop, monkeypatch):
    laptop.start("newton").write(".bashrc", "cat >/dev/null\n")
    monkeypatch.setattr(openssh, "_SLOWEST_SHELL", 0.2)
    with pytest.raises(UnreachableError, match="does not get past its start-up files"):
        user_on("newton")


@pytest.mark.parametrize("shell", ["tcsh", "fish"])
def test_the_login_shell_need_not_be_bash(laptop, lab, shell):
    if not (path := shutil.which(shell)):
        missing(shell, f"sudo apt-get install {shell}")
    newton = laptop.start("newton")
    users = newton.folder / "passwd"
    users.write_text(users.read_text().replace(f"{newton.home}:/bin/bash", f"{newton.home}:{path}"))
    laptop.register()
    assert lab.json("cluster", "list")[0]["release"] == release()
    said = lab.cli("cluster", "add", "newton", "--ssh", "newton", "--python", "snake", expect=1)
    assert "There is no snake there" in said.err


def test_users_text_never_reaches_a_shell(laptop, lab):
    newton, odd = laptop.start("newton"), "$(touch oops)`touch oops`';touch oops;\" !x"
    newton.write(".bashrc", 'printf "%s\\n" "$BASH_EXECUTION_STRING" >>~/lines\n')
    laptop.register(newton={"root": f"~/{odd.replace('$', '')}", "paths": {"DATA": f"/{odd}"}})
    lab.write(odd, "")
    lab.tally(cluster="newton", code=".")
    lab.submit("--hold")
    lab.cli("note", "a", odd)
    assert odd in lab.cli("show", "a").out
    lab.cli("--cluster", "newton", "verify", odd, expect=None)
    assert odd in lab.cli("cluster", "add", "newton", "--ssh", "newton", "--python", odd, expect=1).err
    lines = (newton.home / "lines").read_text().splitlines()
    assert (len(set(lines)), [line for line in lines if "oops" in line]) == (2, [])
    assert [*newton.folder.rglob("oops"), *lab.folder.rglob("oops")] == []


def test_another_release_is_noticed_and_takes_no_submit(laptop, lab, monkeypatch, request, caplog):
    newton, theirs = laptop.start("newton"), release()
    laptop.register()
    monkeypatch.setattr(trainonce, "__version__", "99.0")
    release.cache_clear()
    request.addfinalizer(release.cache_clear)
    lab.tally(cluster="newton")
    assert f"newton has trainonce {theirs}, and this is 99.0+" in lab.submit(expect=3).err
    assert "Run `trainonce cluster upgrade newton`" in caplog.text
    assert not newton.root.exists()
    assert "cluster upgrade newton" in lab.cli("cluster", "list").out


def test_without_ssh_it_says_what_to_install(lab, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))
    assert "Install OpenSSH" in lab.cli("cluster", "add", "newton", "--ssh", "newton", expect=2).err
