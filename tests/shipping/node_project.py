"""Installs packages in a Node project, and evaluates expressions on their models."""

import json
import subprocess

import opcarve


def run(*command, cwd, **options):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def npm_install(folder, *packages):
    run("npm", "install", "--silent", "--no-audit", "--no-fund", *packages, cwd=folder)


def install(build, name, folder, *other_packages):
    opcarve.package(build, format="npm", name=name, out=build.parent / "package")
    archive = run("npm", "pack", "--silent", build.parent / "package", cwd=folder)
    npm_install(folder, f"./{archive}", *other_packages)


def run_script(folder, script, data=None):
    """Run a script that has `data`, and return what it gives to `answer`. A Map comes back as a list of pairs."""
    prelude = """import { readFileSync } from "node:fs";
        const data = JSON.parse(readFileSync(0));
        const failure = (work) => { try { work(); return null; } catch (error) { return error.message; } };
        const answer = (value) =>
            console.log(JSON.stringify(value, (_, item) => (item instanceof Map ? [...item] : item)));"""
    return json.loads(run("node", "--input-type=module", "-e", prelude + script, cwd=folder, input=json.dumps(data)))


def in_node(folder, name, expression, data=None):
    return run_script(
        folder, f'import {{ load }} from "{name}"; const model = await load(); answer({expression});', data
    )


def lines_with_type_errors(folder, lines):
    """Return the lines that TypeScript refuses. An error in any other file fails the test."""
    (folder / "use.mts").write_text("\n".join(lines))
    command = ["node_modules/.bin/tsc", "--noEmit", "--strict", "--module", "nodenext", "--target", "es2022", "use.mts"]
    output = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    errors = [line for line in output.splitlines() if not line.startswith(" ")]
    assert all(error.startswith("use.mts(") for error in errors), output
    return [lines[int(error.removeprefix("use.mts(").partition(",")[0]) - 1] for error in errors]
