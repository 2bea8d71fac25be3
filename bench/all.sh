#!/bin/sh
# Every figure in docs/performance.md: bench/all.sh CALIBRATION EVAL CACHE [PART...]
set -eu
calibration=$1 evaluation=$2 cache=$3
shift 3
[ $# -gt 0 ] || set -- modes classifiers current sparse attention serving
cd "$(dirname "$0")/.."
data() { "$@" --calibration "$calibration" --eval "$evaluation"; }
float=onnxruntime,openvino int8=onnxruntime-int8-per-channel,openvino-int8

for part; do
    case $part in
    modes)
        data python bench/modes.py resnet50.a1_in1k --cache "$cache" --plot docs/modes.png \
            --modes exact,prune,bfloat16,int8,int8-max-drop --peers "$float,openvino-default,$int8" --budget 20
        python bench/balance.py "$cache/resnet50.a1_in1k-exact-0.convswap" 16 32 ;;
    classifiers)
        for model in resnet18.a1_in1k mobilenetv3_large_100.ra_in1k efficientnet_b0.ra_in1k; do
            data python bench/modes.py $model --cache "$cache" --modes exact,int8 \
                --peers "$float,$int8" --batch-sizes 1 --budget 8
        done ;;
    current)
        python bench/peers.py --peers $float --batch-sizes 1 --budget 8 $(printf 'bench/current.py:%s ' \
            yolo11n yolo26n deeplabv3plus mobilevit_xs efficientvit_b0 mobilenetv4_hybrid \
            convnextv2_pico segformer_b0 swin_tiny dinov2_small detr) ;;
    sparse)
        python bench/sparse.py resnet50.a1_in1k --cache "$cache"
        python bench/sparse.py efficientnet_b0.ra_in1k --cache "$cache" --dense ;;
    attention)
        data python bench/attention_int8.py dinov2_small
        data python bench/attention_int8.py detr --side 384 ;;
    serving)
        python bench/serving.py --load "$cache/resnet18.a1_in1k-int8-0.convswap"
        python bench/serving.py --saved "$cache/resnet50.a1_in1k-exact-0.convswap" ;;
    esac
done
