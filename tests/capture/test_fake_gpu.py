from pathlib import Path


def test_launches_and_compile_workers_on_a_fake_gpu(run_compiling, fake_driver, tmp_path):
    cases = Path(__file__).with_name("fake_gpu_cases.py")
    flags = ("-q", "--noconftest", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'cases'}")
    variables = {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "TRITON_LIBCUDA_PATH": fake_driver["TRITON_LIBCUDA_PATH"]}
    run_compiling("-m", "pytest", cases, *flags, **variables)
