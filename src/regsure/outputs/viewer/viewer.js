// The slice viewer of a report. `script_data.py` writes its data; volumes are indexed [axis 0][axis 1][axis 2].
"use strict";
(async () => {
  const root = document.getElementById("viewer");
  const data = JSON.parse(document.getElementById("viewer-data").textContent);
  const CANVAS_SIZE = data.planes.length > 1 ? 420 : 640; // Pixels along the longest axis of the volume.
  const CHECKER_SIZE = CANVAS_SIZE / 10; // Pixels.
  const EDGE_THRESHOLD = 0.18; // Fraction of the strongest gradient of a slice.
  const FRAME_INTERVAL_MS = 120;
  const EDGE_COLOUR = [255, 220, 0];
  const hasFrames = data.frames.length > 1;
  const hasBefore = data.frames.some((frame) => frame.before);

  const state = {
    index: data.initial_index.slice(),
    frame: 0,
    mode: data.initial_mode,
    stage: data.is_series && hasBefore ? "both" : "after",
    colours: data.colours,
    opacity: 50,
    map: data.initial_map,
    showLabels: true,
  };

  // Decoding

  async function decodeVolume(layer) {
    const image = new Image();
    image.src = layer.source;
    await image.decode();
    const canvas = Object.assign(document.createElement("canvas"), { width: image.width, height: image.height });
    const context = canvas.getContext("2d", { willReadFrequently: true });
    context.drawImage(image, 0, 0);
    const pixels = context.getImageData(0, 0, image.width, image.height).data;
    const [depth, height, width] = layer.shape;
    const columnCount = image.width / width;
    layer.voxels = new Uint8Array(depth * height * width);
    for (let slice = 0, target = 0; slice < depth; slice++) {
      const corner = Math.floor(slice / columnCount) * height * image.width + (slice % columnCount) * width;
      for (let row = 0; row < height; row++) {
        for (let column = 0; column < width; column++) {
          layer.voxels[target++] = pixels[4 * (corner + row * image.width + column)];
        }
      }
    }
    layer.strides = [height * width, width, 1];
  }

  // Sampling. A layer can be coarser than the display grid; both cover the same box.

  function findVoxel(layer, axis) {
    return Math.floor(((state.index[axis] + 0.5) * layer.shape[axis]) / data.shape[axis]);
  }

  function computeTaps(layer, axis, pixelCount, isFlipped, isNearest) {
    const length = layer.shape[axis];
    return Array.from({ length: pixelCount }, (_, pixel) => {
      const fraction = (pixel + 0.5) / pixelCount;
      const position = Math.min(length - 1, Math.max(0, (isFlipped ? 1 - fraction : fraction) * length - 0.5));
      const low = isNearest ? Math.round(position) : Math.floor(position);
      const high = Math.min(low + 1, length - 1);
      return [low * layer.strides[axis], high * layer.strides[axis], isNearest ? 0 : position - low];
    });
  }

  function extractSlice(layer, view, isNearest = false) {
    const { plane, canvas } = view;
    const rows = computeTaps(layer, plane.row_axis, canvas.height, plane.is_row_flipped, isNearest);
    const columns = computeTaps(layer, plane.column_axis, canvas.width, false, isNearest);
    const voxels = layer.voxels.subarray(findVoxel(layer, plane.normal_axis) * layer.strides[plane.normal_axis]);
    const values = new Float32Array(canvas.width * canvas.height);
    let pixel = 0;
    for (const [top, bottom, rowWeight] of rows) {
      for (const [left, right, weight] of columns) {
        const upper = voxels[top + left] * (1 - weight) + voxels[top + right] * weight;
        const lower = voxels[bottom + left] * (1 - weight) + voxels[bottom + right] * weight;
        values[pixel++] = upper * (1 - rowWeight) + lower * rowWeight;
      }
    }
    return values;
  }

  // Drawing

  function findEdges(values, width) {
    const step = 2;
    const margin = (step + 1) * (width + 1);
    const magnitudes = new Float32Array(values.length);
    const directions = new Int32Array(values.length);
    let maximum = 0;
    for (let pixel = margin; pixel < values.length - margin; pixel++) {
      if (pixel % width < step || pixel % width >= width - step) continue;
      const across = values[pixel + step] - values[pixel - step];
      const down = values[pixel + step * width] - values[pixel - step * width];
      magnitudes[pixel] = Math.hypot(across, down);
      directions[pixel] = Math.abs(across) > Math.abs(down) ? 1 : width;
      maximum = Math.max(maximum, magnitudes[pixel]);
    }
    return magnitudes.map(
      (magnitude, pixel) =>
        magnitude > EDGE_THRESHOLD * maximum &&
        magnitude > magnitudes[pixel - directions[pixel]] &&
        magnitude >= magnitudes[pixel + directions[pixel]],
    );
  }

  function mixColour(pixels, pixel, colour, opacity) {
    for (let channel = 0; channel < 3; channel++) {
      pixels[4 * pixel + channel] += opacity * (colour[channel] - pixels[4 * pixel + channel]);
    }
  }

  function drawImages(pixels, fixed, moving, width) {
    const weight = state.opacity / 100;
    // Under a map the blend is grey, so that every colour is one of the legend.
    const colours = state.map === "" ? state.colours : "grey";
    const edges = state.mode === "edges" ? findEdges(moving, width) : null;
    const [base, overlay] = colours === "hot-fixed" ? [moving, fixed] : [fixed, moving];
    for (let pixel = 0; pixel < fixed.length; pixel++) {
      let grey = state.mode === "moving" ? moving[pixel] : fixed[pixel];
      if (state.mode === "checkerboard") {
        const square = Math.floor((pixel % width) / CHECKER_SIZE) + Math.floor(pixel / width / CHECKER_SIZE);
        if (square % 2) grey = moving[pixel];
      } else if (state.mode === "blend") {
        grey = colours === "grey" ? fixed[pixel] + weight * (moving[pixel] - fixed[pixel]) : base[pixel];
      }
      pixels[4 * pixel] = pixels[4 * pixel + 1] = pixels[4 * pixel + 2] = grey;
      pixels[4 * pixel + 3] = 255;
      if (edges?.[pixel]) {
        mixColour(pixels, pixel, EDGE_COLOUR, 1);
      } else if (state.mode === "blend" && colours === "green-magenta") {
        // At opacity 0 both channels show the fixed image; at 100, the moving image.
        const difference = moving[pixel] - fixed[pixel];
        pixels[4 * pixel] = pixels[4 * pixel + 2] = fixed[pixel] + Math.min(1, 2 * weight) * difference;
        pixels[4 * pixel + 1] = fixed[pixel] + Math.max(0, 2 * weight - 1) * difference;
      } else if (state.mode === "blend" && colours !== "grey") {
        const level = Math.round(overlay[pixel]);
        mixColour(pixels, pixel, data.hot_colours[level], weight * Math.min(1, level / data.opaque_hot_level));
      }
    }
  }

  function drawMap(pixels, map, view) {
    extractSlice(map, view, true).forEach((level, pixel) => {
      if (level) mixColour(pixels, pixel, data.map_colours[level], data.map_opacity);
    });
  }

  function drawOutlines(pixels, layer, view) {
    const labels = extractSlice(layer, view, true);
    const width = view.canvas.width;
    labels.forEach((label, pixel) => {
      if (!label) return;
      const neighbours = [labels[pixel - 1], labels[pixel + 1], labels[pixel - width], labels[pixel + width]];
      if (neighbours.some((neighbour) => neighbour !== label)) mixColour(pixels, pixel, layer.colours[label], 1);
    });
  }

  function drawCrosshair(context, { plane, canvas }) {
    const rowFraction = (state.index[plane.row_axis] + 0.5) / data.shape[plane.row_axis];
    const x = ((state.index[plane.column_axis] + 0.5) / data.shape[plane.column_axis]) * canvas.width;
    const y = (plane.is_row_flipped ? 1 - rowFraction : rowFraction) * canvas.height;
    context.fillStyle = "#4dd2ff";
    for (const offset of [-16, 6]) {
      context.fillRect(x + offset, y - 0.5, 10, 1.5);
      context.fillRect(x - 0.5, y + offset, 1.5, 10);
    }
  }

  function drawView(view) {
    const { canvas, plane, stage } = view;
    const frame = data.frames[state.frame];
    const context = canvas.getContext("2d");
    const image = context.createImageData(canvas.width, canvas.height);
    const fixed = extractSlice(data.fixed, view);
    const movingLayer = frame?.[stage] ?? frame?.after;
    drawImages(image.data, fixed, movingLayer ? extractSlice(movingLayer, view) : fixed, canvas.width);
    if (state.map !== "") drawMap(image.data, data.maps[state.map], view);
    for (const layer of state.showLabels ? data.labels : []) {
      if (stage === "after" || !layer.is_registered) drawOutlines(image.data, layer, view);
    }
    context.putImageData(image, 0, 0);
    drawCrosshair(context, view);
    view.slider.value = state.index[plane.normal_axis];
  }

  function describePosition() {
    const point = data.index_to_point.map((row) => row.reduce((sum, value, axis) => sum + value * (state.index[axis] ?? 1), 0));
    const parts = [`${"LPS".slice(0, point.length)} (${point.map((value) => value.toFixed(1)).join(", ")}) mm`];
    if (hasFrames) parts.unshift(data.frames[state.frame].name);
    const readLevel = (layer) => layer.voxels[[0, 1, 2].reduce((sum, axis) => sum + findVoxel(layer, axis) * layer.strides[axis], 0)];
    for (const map of data.maps) {
      const level = readLevel(map);
      const value = map.limits[0] + ((level - 1) / 254) * (map.limits[1] - map.limits[0]);
      const bound = level === 255 ? "≥ " : "";
      if (level) parts.push(`${map.legend}: ${bound}${Number(value.toPrecision(2))}`);
    }
    return parts.join(" · ");
  }

  function update(changes = {}) {
    Object.assign(state, changes);
    for (const [key, control] of Object.entries(controls)) {
      control[control.type === "checkbox" ? "checked" : "value"] = state[key];
    }
    for (const [stage, row] of Object.entries(rows)) row.hidden = state.stage !== "both" && state.stage !== stage;
    for (const legend of root.querySelectorAll("[data-map]")) legend.hidden = legend.dataset.map !== String(state.map);
    views.filter((view) => !rows[view.stage].hidden).forEach(drawView);
    readout.textContent = describePosition();
  }

  // Controls

  function createElement(tag, properties = {}, ...children) {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  }

  function addControl(key, title, control) {
    controls[key] = Object.assign(control, { name: key });
    control.addEventListener(control.type === "range" ? "input" : "change", () => {
      const values = { checkbox: control.checked, range: control.valueAsNumber };
      update({ [key]: values[control.type] ?? control.value });
    });
    toolbar.append(createElement("label", {}, `${title} `, control));
  }

  function addSelect(key, title, options) {
    addControl(key, title, createElement("select", {}, ...options.map(([value, text]) => new Option(text, value))));
  }

  function addPlayButton() {
    let timer = null;
    const button = createElement("button", { type: "button", name: "play" }, "Play");
    const showNextFrame = () => update({ frame: (state.frame + 1) % data.frames.length });
    button.addEventListener("click", () => {
      timer = timer ? clearInterval(timer) : setInterval(showNextFrame, FRAME_INTERVAL_MS);
      button.textContent = timer ? "Pause" : "Play";
      readout.ariaLive = timer ? "off" : "polite";
    });
    toolbar.append(button);
  }

  function setIndex(axis, value) {
    state.index[axis] = Math.min(data.shape[axis] - 1, Math.max(0, Math.floor(value)));
  }

  function createView(plane, stage) {
    const extents = data.shape.map((length, axis) => length * data.spacing[axis]);
    const longestExtent = Math.max(...data.planes.flatMap((other) => [extents[other.row_axis], extents[other.column_axis]]));
    const [height, width] = [plane.row_axis, plane.column_axis].map((axis) =>
      Math.max(1, Math.round((CANVAS_SIZE * extents[axis]) / longestExtent)),
    );
    const title = hasBefore ? `${plane.name}, ${data.stage_names[stage]}` : plane.name;
    const canvas = createElement("canvas", { width, height, tabIndex: 0, role: "img", ariaLabel: title });
    const sliceCount = data.shape[plane.normal_axis];
    const slider = createElement("input", { type: "range", max: sliceCount - 1, ariaLabel: `${title}: slice` });
    slider.hidden = sliceCount === 1;
    const move = (event, axis, step) => {
      event.preventDefault();
      setIndex(axis, state.index[axis] + step);
      update();
    };
    slider.addEventListener("input", (event) => move(event, plane.normal_axis, slider.value - state.index[plane.normal_axis]));
    canvas.addEventListener("wheel", (event) => {
      // The wheel scrolls the page until the user selects a view.
      if (document.activeElement === canvas) move(event, plane.normal_axis, -Math.sign(event.deltaY));
    });
    canvas.addEventListener("keydown", (event) => {
      const down = plane.is_row_flipped ? -1 : 1;
      const step = {
        ArrowLeft: [plane.column_axis, -1],
        ArrowRight: [plane.column_axis, 1],
        ArrowUp: [plane.row_axis, -down],
        ArrowDown: [plane.row_axis, down],
        PageUp: [plane.normal_axis, 1],
        PageDown: [plane.normal_axis, -1],
      }[event.key];
      if (step) move(event, ...step);
    });
    canvas.addEventListener("click", (event) => {
      const rowFraction = event.offsetY / canvas.clientHeight;
      setIndex(plane.row_axis, (plane.is_row_flipped ? 1 - rowFraction : rowFraction) * data.shape[plane.row_axis]);
      setIndex(plane.column_axis, (event.offsetX / canvas.clientWidth) * data.shape[plane.column_axis]);
      update();
    });
    const figure = createElement("figure", {}, canvas, slider, createElement("figcaption", {}, title));
    Object.assign(figure.style, { flex: `${width} 1 0`, maxWidth: `${width}px` });
    rows[stage].append(figure);
    return { plane, stage, canvas, slider };
  }

  function createMarkerButton({ text, index, frame, map }) {
    const button = createElement("button", { type: "button" }, `Go to: ${text}`);
    button.addEventListener("click", () =>
      update({ index: index?.slice() ?? state.index, frame: frame ?? state.frame, map: map ?? data.initial_map }),
    );
    return createElement("li", {}, button);
  }

  const frameLayers = data.frames.flatMap((frame) => [frame.before, frame.after]).filter(Boolean);
  await Promise.all([data.fixed, ...frameLayers, ...data.maps, ...data.labels].map(decodeVolume));

  const controls = {};
  const toolbar = createElement("div", { className: "toolbar" });
  const readout = createElement("p", { className: "readout", ariaLive: "polite" });
  const stages = hasBefore ? ["before", "after"] : ["after"];
  const rows = Object.fromEntries(stages.map((stage) => [stage, createElement("div", { className: `views ${stage}` })]));
  const stageList = createElement("div", { className: data.planes.length > 1 ? "" : "side-by-side" }, ...Object.values(rows));
  const views = stages.flatMap((stage) => data.planes.map((plane) => createView(plane, stage)));
  if (data.frames.length) {
    const { fixed_name: fixedName, moving_name: movingName } = data;
    addSelect("mode", "View", [
      ["blend", "Blend"],
      ["checkerboard", "Checkerboard"],
      ["edges", "Edges"],
      ["fixed", `Only the ${fixedName}`],
      ["moving", `Only the ${movingName}`],
    ]);
    addSelect("colours", "Blend colours", [
      ["green-magenta", `Green ${fixedName}, magenta ${movingName}`],
      ["hot-moving", `Hot ${movingName} over grey`],
      ["hot-fixed", `Hot ${fixedName} over grey`],
      ["grey", "Grey"],
    ]);
    addControl("opacity", "Opacity", createElement("input", { type: "range", step: 5 }));
  }
  if (hasBefore) addSelect("stage", "Show", [...Object.entries(data.stage_names), ["both", "both"]]);
  if (data.maps.length) addSelect("map", "Map", [["", "None"], ...data.maps.map((map, index) => [index, map.legend])]);
  if (data.labels.length) addControl("showLabels", "Outlines", createElement("input", { type: "checkbox" }));
  if (hasFrames) {
    addControl("frame", data.is_series ? "Frame" : "Image", createElement("input", { type: "range", max: data.frames.length - 1 }));
    addPlayButton();
  }
  root.querySelector(".static").replaceWith(toolbar, stageList, readout);
  const markers = createElement("ul", { className: "markers" }, ...data.markers.map(createMarkerButton));
  const help = "Click a view to move the cursor; the wheel then changes the slice. Keys: arrows, Page Up and Page Down.";
  root.append(markers, createElement("p", { className: "help" }, help));
  // A gallery links to a frame as "#viewer-<index>".
  const showLinkedFrame = () => {
    const frame = data.frames.findIndex(({ index }) => location.hash === `#viewer-${index}`);
    if (frame >= 0) root.scrollIntoView();
    update(frame >= 0 ? { frame } : {});
  };
  addEventListener("hashchange", showLinkedFrame);
  showLinkedFrame();
  root.dataset.ready = "true";
})();
