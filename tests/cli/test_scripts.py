import subprocess
import sys

from tests.processes import ROOT

SCRIPT = """
import torch
from nvfuser import FusionDefinition

x = torch.ones(4, device="cuda")
torch.optim.SGD([x.clone().requires_grad_()], lr=0.1)
with FusionDefinition() as fd:
    fd.add_output(fd.ops.neg(fd.from_pytorch(x)))
fd.execute([x])
torch.cuda.synchronize()
"""


def test_a_script_may_be_the_first_to_import_dynamo(tmp_path):
    """Making an optimizer imports it, while the CPU stands in for a GPU that is not there."""
    (script := tmp_path / "report.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "-m", "egfuse", "run", script], cwd=ROOT, capture_output=True, text=True)
    assert "right: it matches the reference" in done.stdout, done.stderr
