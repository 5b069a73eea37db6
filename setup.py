"""What pyproject.toml cannot say: the build needs the three linked folders, and installs attnbench.pth."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

for name in ("attention", "models", "configs"):
    if not (Path(__file__).parent / "attnbench" / name).is_dir():
        raise SystemExit(
            f"attnbench/{name} must be a symbolic link to ../{name}, and this checkout has none. "
            "Clone again with `git clone -c core.symlinks=true`."
        )


class BuildWithPth(build_py):
    """Python runs attnbench.pth as it starts, which is how attnbench gets into a script."""

    def run(self):
        super().run()
        # An editable wheel takes nothing from the build folder.
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.copy_file("attnbench.pth", str(Path(folder, "attnbench.pth")))


setup(cmdclass={"build_py": BuildWithPth})
