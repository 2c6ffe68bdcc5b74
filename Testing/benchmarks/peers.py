"""Rigid registration by other tools at their usual settings. Each returns a SimpleITK transform and its seconds."""

import io
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from benchmarks.common import time_call
from regsure.transforms.matrices import build_linear_transform

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


def register_with_elastix(fixed, moving):
    import itk

    images = []
    with tempfile.TemporaryDirectory() as directory:
        for name, image in (("fixed", fixed), ("moving", moving)):
            sitk.WriteImage(image, Path(directory) / f"{name}.mha")
            images.append(itk.imread(Path(directory) / f"{name}.mha", itk.F))
    parameters = itk.ParameterObject.New()
    parameters.AddParameterMap(parameters.GetDefaultParameterMap("rigid"))
    register = itk.elastix_registration_method
    itk.ElastixRegistrationMethod[type(images[0]), type(images[0])]  # Loads the library before the timing starts.
    (_, result), seconds = time_call(register, *images, parameter_object=parameters, log_to_console=False)
    parameter_map = result.GetParameterMap(0)
    transform = sitk.Euler3DTransform([float(value) for value in parameter_map["CenterOfRotationPoint"]])
    transform.SetParameters([float(value) for value in parameter_map["TransformParameters"]])
    return transform, seconds


def register_with_greedy(fixed, moving):
    from picsl_greedy import Greedy3D

    greedy = Greedy3D()
    command = "-i fixed moving -a -dof 6 -ia-image-centers -n 100x50x0 -m NMI -o matrix -V 0"
    _, seconds = time_call(greedy.execute, command, fixed=fixed, moving=moving, matrix=None, out=io.StringIO())
    return build_linear_transform(RAS_TO_LPS @ np.array(greedy["matrix"]) @ RAS_TO_LPS), seconds
